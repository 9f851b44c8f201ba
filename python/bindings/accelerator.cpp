#include "bindings.h"
#include "stoker/engine/engine.h"
#include "stoker/engine/loss.h"
#include "stoker/verify.h"

namespace stoker::python {
namespace {

/// It waits for c10d's threads, which may need the GIL to let go of a tensor.
void delete_without_gil(Accelerator* accelerator) {
  std::optional<py::gil_scoped_release> no_gil;
  if (accelerator->world_size() > 1 && PyGILState_Check() != 0) no_gil.emplace();
  delete accelerator;
}

std::shared_ptr<Accelerator> make_accelerator(
    const py::object& model, const py::object& optimizer, const AcceleratorConfig& config,
    const py::object& scheduler, EMA* ema, std::optional<at::Device> device,
    std::optional<LossScaleConfig> loss_scale, const std::shared_ptr<Batches>& loader,
    const std::optional<std::string>& obstacle_to_compiling) {
  const ModelRef adapted = adapt_model(model);
  return with_os_errors([&] {
    const OptimizerRef stepper = adapt_optimizer(optimizer);
    Attachments attachments{
        adapt_scheduler(scheduler), ema, device, python_host(), loss_scale, loader,
        obstacle_to_compiling};
    const py::gil_scoped_release no_gil;
    return std::shared_ptr<Accelerator>(
        new Accelerator(adapted, stepper, config, std::move(attachments)), &delete_without_gil);
  });
}

/// `saved` has `state_dict` and `load_state_dict`.
void register_state(Accelerator& accelerator, const std::string& name, const py::object& saved,
                    bool is_required) {
  const WeakObject object(saved);
  const auto save = [=] { return object.state("state_dict", name); };
  const auto load = [=](const State& state) { object.call("load_state_dict", state); };
  accelerator.register_state(name, Stateful{save, load}, is_required);
}

/// A list of one, or of none at the epoch's end, since a batch may itself be None.
std::vector<Tree> next_batch(Accelerator& accelerator) {
  std::vector<Tree> batches;
  if (auto batch = accelerator.engine().epochs.next_or_end()) batches.push_back(*std::move(batch));
  return batches;
}

/// Calls `forward`. Gives its output, and the default count unless that has its own. `outline()`
/// gives the batch as plain dicts and lists.
py::tuple counted(const py::function& forward, const py::function& outline, bool is_from_labels,
                  engine::GuessedCounts* guessed) {
  constexpr int kOutlineDepth = 8;
  Tree batch;
  const engine::DefaultCount count(batch, is_from_labels);
  const py::object output = forward();
  if (engine::own_count(to_tree(output))) return py::make_tuple(output, py::none());
  batch = to_tree(outline(), kOutlineDepth);
  if (const std::optional<double> labels = count.labels()) return py::make_tuple(output, *labels);
  if (guessed) guessed->note(batch);
  return py::make_tuple(output, engine::Samples::in(batch).count);
}

at::Tensor step(Accelerator& accelerator, const Tree& batch, const py::function& forward) {
  return with_os_errors([&] { return accelerator.step(batch, adapt_forward(forward)); });
}

/// The "leaves" of the latest step's output, and its count.
py::tuple last_leaves(const Accelerator& accelerator) {
  py::list leaves;
  for (const Tree& leaf : *accelerator.last_output()["leaves"].as<Tree::List>()) {
    const auto* number = leaf.as<double>();
    leaves.append(number ? py::cast(*number) : py::cast(leaf.tensor()));
  }
  return py::make_tuple(leaves, accelerator.engine().accumulator.last_count());
}

Tree evaluate(Accelerator& accelerator, const Tree& batch, const py::function& forward) {
  const auto call = [&](const Tree& moved) {
    const py::gil_scoped_acquire gil;
    return carrying({}, forward(moved));
  };
  return with_files([&] { return accelerator.evaluate(batch, call); });
}

TrainingPlan plan_for(Accelerator& accelerator, const Tree& batch, const py::function& forward) {
  return with_files([&] { return accelerator.plan_for(batch, adapt_forward(forward)); });
}

void backward(Accelerator& accelerator, const py::object& loss, const py::object& count,
              bool retain_graph) {
  const Tree pair{to_tree(loss, 0), to_tree(count, 0)};
  const py::gil_scoped_release no_gil;
  const engine::Loss read = engine::loss_from(pair, engine::DefaultCount({}));
  with_os_errors([&] { accelerator.backward(read.mean, read.count, retain_graph); });
}

/// `make_copy()` returns a model, its optimizer, and a function of a batch.
Verification verify_copies(const py::function& make_copy, const std::vector<Tree>& batches,
                           const AcceleratorConfig& config) {
  std::vector<py::tuple> copies;
  const auto make_trainee = [&] {
    const py::gil_scoped_acquire gil;
    const py::tuple& copy = copies.emplace_back(make_copy());
    const py::handle forward = copy[2].ptr();
    return Trainee{adapt_model(copy[0]), adapt_optimizer(copy[1]), [forward](const Tree& batch) {
                     const py::gil_scoped_acquire gil;
                     return to_tree(forward(batch));
                   }};
  };
  const py::gil_scoped_release no_gil;
  return verify(make_trainee, batches, config, python_host());
}

void bind_class(py::module_& module) {
  bind_guard<Accelerator::Scope>(module, "Scope");
  py::class_<Accelerator, std::shared_ptr<Accelerator>>(module, "Accelerator")
      .def(py::init(guarded(&make_accelerator)), py::keep_alive<1, 6>())
      .def("step", unlocked(&step))
      .def("last_leaves", guarded(&last_leaves))
      .def("backward", guarded(&backward))
      .def("evaluate", guarded(&evaluate))
      .def("plan_for", guarded(&plan_for))
      .def("plan", &Accelerator::plan, py::return_value_policy::copy)
      .def("update", unlocked(raising_os_errors(&Accelerator::update)))
      .def("flush", unlocked(raising_os_errors(&Accelerator::flush)))
      .def("end_epoch", unlocked(raising_os_errors(&Accelerator::end_epoch)))
      .def("discard", guarded(&Accelerator::discard))
      .def("weighs_batches",
           [](Accelerator& accelerator) {
             return accelerator.engine().accumulator.weighs_batches();
           })
      .def("check_step_by_hand", guarded([](Accelerator& accelerator) {
             accelerator.engine().updater.check_step_by_hand();
           }))
      .def("begin_epoch",
           unlocked([](Accelerator& accelerator) { accelerator.engine().epochs.begin(); }))
      .def("next_batch", unlocked(&next_batch))
      .def("abandon_epoch", [](Accelerator& accelerator) { accelerator.engine().epochs.abandon(); })
      .def("position",
           [](Accelerator& accelerator) {
             const Batches::Position position = accelerator.engine().cursor.position();
             return std::pair(position.epoch, position.batch);
           })
      .def("save", on_files(&Accelerator::save))
      .def("wait_for_save", on_files(&Accelerator::wait_for_save))
      .def("load", on_files(&Accelerator::load))
      .def("register_state", guarded(&register_state))
      .def("describe_model",
           [](Accelerator& accelerator, const py::object& model) {
             accelerator.engine().checkpointer.describe_model_by([weak = WeakObject(model)] {
               const py::gil_scoped_acquire gil;
               return call_python<State>("stoker._formats.architecture", "describe", weak.get());
             });
           })
      .def("load_parts",
           on_files([](Accelerator& accelerator, const State& parts, const Path& source) {
             engine::Checkpointer& checkpointer = accelerator.engine().checkpointer;
             const auto on_disk = checkpointer.spill_copies();
             checkpointer.restore(checkpointer.parts(), parts,
                                  "the checkpoint " + io::quoted(source));
           }))
      .def("state_dict", guarded(&Accelerator::state_dict))
      .def("load_state_dict", guarded(&Accelerator::load_state_dict))
      .def("scope",
           unlocked([](Accelerator& accelerator) { return Held<Accelerator::Scope>(accelerator); }))
      .def("gather_for_metrics", unlocked(&Accelerator::gather_for_metrics))
      .def("full_state_dict", on_files(&Accelerator::full_state_dict))
      .def("shares_loader",
           [](Accelerator& accelerator) {
             const bool is_allowed = accelerator.config().shard_data != OptionValue(false);
             return accelerator.engine().cursor.is_sharded().value_or(is_allowed);
           })
      .def("bytes_sent", &Accelerator::bytes_sent)
      .def("ranks",
           [](const Accelerator& accelerator) {
             return std::tuple(accelerator.rank(), accelerator.world_size(),
                               accelerator.data_rank(), accelerator.data_ranks());
           })
      .def("compiles",
           [](Accelerator& accelerator) { return accelerator.engine().context.compilation.is_on; })
      .def("note_compilation",
           [](Accelerator& accelerator, const std::string& state) {
             accelerator.engine().context.compilation.state = state;
           })
      .def("report", guarded([](const Accelerator& accelerator) {
             return from_report(accelerator.report());
           }))
      .def("loss_scale", unlocked(&Accelerator::loss_scale),
           py::return_value_policy::reference_internal)
      .def("output_dtype",
           [](const Accelerator& accelerator) { return accelerator.precision().output; })
      .def("cast_output", guarded([](const Accelerator& accelerator, const at::Tensor& tensor) {
             return accelerator.precision().cast_output(tensor);
           }))
      .def_property_readonly("device", &Accelerator::device)
      // Reading these may wait for a GPU, and warn of a skip.
      .def_property_readonly("updates", unlocked(&Accelerator::updates))
      .def_property_readonly("skipped", unlocked(&Accelerator::skipped))
      .def_property_readonly("grad_norm", unlocked(&Accelerator::grad_norm));
}

void bind_verify(py::module_& module) {
  py::class_<Verification>(module, "Verification", "How Stoker compares with plain PyTorch.")
      .def_readonly("ok", &Verification::ok)
      .def_readonly("precision", &Verification::precision)
      .def_readonly("memory", &Verification::memory)
      .def_readonly("max_error", &Verification::max_error)
      .def_readonly("loss_error", &Verification::loss_error)
      .def_readonly("gradient_error", &Verification::gradient_error)
      .def_readonly("update_error", &Verification::update_error)
      .def_readonly("speedup", &Verification::speedup)
      .def_readonly("plain_seconds", &Verification::plain_seconds)
      .def_readonly("stoker_seconds", &Verification::stoker_seconds)
      .def_readonly("plain_peak_bytes", &Verification::plain_peak_bytes)
      .def_readonly("stoker_peak_bytes", &Verification::stoker_peak_bytes)
      .def("__repr__", &Verification::text);
  module.def("verify", guarded(&verify_copies));
}

}  // namespace

void bind_accelerator(py::module_& module) {
  bind_class(module);
  bind_verify(module);
  py::class_<engine::GuessedCounts>(module, "GuessedCounts").def(py::init<>());
  module.def("counted", guarded(&counted));
  module.def("system_info", guarded([] { return system_info().text(); }));
}

}  // namespace stoker::python
