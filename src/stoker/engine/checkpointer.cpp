#include "stoker/engine/checkpointer.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/checkpoint/series.h"
#include "stoker/checkpoint/weights.h"
#include "stoker/core/errors.h"
#include "stoker/core/span.h"
#include "stoker/core/state_index.h"
#include "stoker/optim/saved.h"

namespace stoker::engine {
namespace {

using checkpoint::Part;
using checkpoint::Parts;

constexpr const char* kRegistered = "registered/";

Stateful saved(DynamicLossScale& scale) {
  return {[&scale] {
            return State::Dict{{"loss_scale", scale.state_dict().loss_scale},
                               {"clean_updates", scale.state_dict().clean_updates}};
          },
          [&scale](const State& state) {
            scale.load_state_dict({state["loss_scale"].number(), state["clean_updates"].count()});
          }};
}

Stateful outside_parameters(const OptimizerRef& optimizer, const ModelRef& model) {
  const auto live = [=] { return optim::outside_parameters(*optimizer, *model); };
  return {[=] { return State::of(live()); },
          [=](const State& state) {
            const c10::NoGradGuard no_grad;
            const StateIndex saved(state);
            for (const auto& [name, parameter] : live()) {
              const State& values = saved[name];
              TORCH_CHECK_VALUE(values.tensor().sizes() == parameter.sizes(), "'", name, "' is ",
                                values.describe(), ", but this run's has shape ",
                                parameter.sizes());
              parameter.copy_(values.tensor());
            }
          }};
}

/// A script that saves or loads in evaluation mode is evaluating, and sets the modes itself.
Stateful modes_while_training(const ModelRef& model) {
  const Stateful modes = optim::saved_modes(model);
  return {modes.save, [=](const State& state) {
            if (model->is_training() && state[""].flag()) modes.load(state);
          }};
}

/// Training that goes on without these loses them at its next save.
void warn_of_unused(const Parts& parts, const State& saved, const std::string& source) {
  for (const auto& entry : saved.dict()) {
    const std::string& name = entry.first;
    const bool matters = name == "ema" || name == "scheduler" || name.starts_with(kRegistered);
    if (matters && std::ranges::count(parts, name, &Part::name) == 0) {
      TORCH_WARN("This run has no '", name, "', so that part of ", source, " is not used.");
    }
  }
}

/// If not, a checkpoint keeps all the weights in one file, where other programs can open them.
bool is_much_of(const NamedTensors& frozen, const Model& model) {
  const auto bytes_in = [](const NamedTensors& tensors) {
    int64_t bytes = 0;
    for (const auto& named : tensors) bytes += named.second.numel() * named.second.element_size();
    return bytes;
  };
  return 4 * bytes_in(frozen) >= bytes_in(model.parameters()) + bytes_in(model.buffers());
}

}  // namespace

Checkpointer::Checkpointer(const Context& context, distributed::Strategy& strategy,
                           UpdateTracker& tracker, StepExecutor& executor,
                           GradAccumulator& accumulator, data::Cursor& cursor)
    : context_(context),
      strategy_(strategy),
      tracker_(tracker),
      executor_(executor),
      accumulator_(accumulator),
      cursor_(cursor),
      added_groups_(optim::saved_added_groups(context.optimizer, context.model)) {}

Stateful Checkpointer::counts_and_window() {
  return {[this] {
            State state = tracker_.state_dict();
            accumulator_.save_into(state);
            return state;
          },
          [this](const State& state) {
            tracker_.load_state_dict(state);
            accumulator_.load_from(state);
          }};
}

Stateful Checkpointer::data_position() {
  return {[this] {
            cursor_.finish_round();
            return cursor_.state_dict();
          },
          [this](const State& state) { cursor_.load_state_dict(state); }};
}

Parts Checkpointer::parts() {
  tracker_.synchronize();
  const ModelRef& model = context_.model;
  const OptimizerRef& optimizer = context_.optimizer;
  Parts parts{
      {"model", checkpoint::weights_of(model)},
      {"added_groups", added_groups_, Part::IfAbsent::ignore},
      {"requires_grad", optim::saved_requires_grad(optimizer, model), Part::IfAbsent::ignore},
      {"modes", modes_while_training(model), Part::IfAbsent::ignore}};
  if (const SchedulerRef& scheduler = context_.attachments.scheduler) {
    scheduler->undo_manual_steps(*optimizer);
    parts.push_back({"scheduler", optim::saved(scheduler)});
  }
  parts.push_back({"optimizer", optim::saved(optimizer, model)});
  if (Stateful outside = outside_parameters(optimizer, model); !outside.save().dict().empty()) {
    parts.push_back({"outside_parameters", std::move(outside)});
  }
  if (EMA* const ema = context_.attachments.ema) parts.push_back({"ema", optim::saved(*ema)});
  if (DynamicLossScale* const scale = tracker_.loss_scale()) {
    parts.push_back({"loss_scale", saved(*scale), Part::IfAbsent::ignore});
  }
  parts.insert(parts.end(), registered_.begin(), registered_.end());
  parts.push_back({"accelerator", counts_and_window()});
  executor_.add_parts(parts);
  parts.push_back({"data", data_position()});
  parts.push_back({"random", context_.generators()});
  strategy_.adapt_checkpoint(parts);
  return parts;
}

void Checkpointer::register_state(const std::string& name, Stateful object, bool required) {
  TORCH_CHECK_VALUE(std::ranges::count(registered_, kRegistered + name, &Part::name) == 0,
                    "a state named '", name, "' is registered already; choose another name");
  registered_.push_back({kRegistered + name, std::move(object),
                         required ? Part::IfAbsent::refuse : Part::IfAbsent::warn});
}

checkpoint::FrozenWeights Checkpointer::frozen_weights() {
  if (latest_snapshot_.valid()) latest_snapshot_.wait();
  std::unordered_set<const c10::TensorImpl*> trained;
  for (const at::Tensor& parameter : context_.optimizer->parameters()) {
    if (parameter.requires_grad()) trained.insert(parameter.unsafeGetTensorImpl());
  }
  NamedTensors frozen = context_.model->parameters();
  std::ranges::move(context_.model->buffers(), std::back_inserter(frozen));
  std::erase_if(frozen, [&](const auto& named) {
    const at::Tensor& tensor = named.second;
    return trained.contains(tensor.unsafeGetTensorImpl()) || tensor.layout() != at::kStrided ||
           tensor.is_meta() || tensor.is_nested() || tensor.numel() == 0 ||
           tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
           !io::safetensors_can_hold(tensor.scalar_type());
  });
  return {std::move(frozen), {}, store_, store_of_shards_, strategy_.rank()};
}

std::shared_future<void> Checkpointer::save_async(
    const Parts& parts, bool is_best, std::function<void(const checkpoint::Snapshot&)> write) {
  const Span in_trace(phase::kSave);
  const profile::Lap lap = context_.time(profile::Phase::save);
  if (latest_snapshot_.valid()) latest_snapshot_.wait();  // One in memory at a time.
  const auto on_disk = spill_copies();
  State states = checkpoint::gather(parts);
  if (State described = architecture(); !described.is_none()) {
    states.set(kArchitecture, std::move(described));
  }
  checkpoint::FrozenWeights frozen = frozen_weights();
  if (is_much_of(frozen.live, *context_.model)) {
    frozen.names = checkpoint::find_frozen(states, frozen.live);
  }
  const auto snapshot =
      std::make_shared<checkpoint::Snapshot>(states, is_best, strategy_.writer_group(), frozen);
  return latest_snapshot_ = write_async([snapshot, write = std::move(write)] { write(*snapshot); });
}

std::shared_future<void> Checkpointer::write_async(std::function<void()> write) {
  // Any copy that the writer makes goes where the caller's would.
  return checkpoint::writer().post(
      [write = std::move(write), spill = allocator::SpillGuard::current()] {
        const allocator::SpillGuard as_for_the_caller(spill);
        write();
      });
}

void Checkpointer::save(const Parts& parts, const Path& directory, bool background) {
  TORCH_CHECK_VALUE(!directory.empty(), "the directory's name is empty; use '.' for this one");
  const profile::Lap lap = context_.time(profile::Phase::save);
  TORCH_CHECK_VALUE(strategy_.world_size() == 1 ||
                        strategy_.all_reduce_max("save()", accumulator_.is_open() ? 1 : 0) == 0,
                    "several ranks cannot save within an accumulation window; save just after an "
                    "update, or call flush() first");
  const auto write = [background,
                      directory = absolute(directory)](const checkpoint::Snapshot& snapshot) {
    try {
      snapshot.write_locked(directory);
    } catch (const std::exception& error) {
      if (background) {
        TORCH_WARN("A save in the background failed: ", message_of(error));
      }
      throw;
    }
  };
  latest_save_ = save_async(parts, /*is_best=*/false, write);
  if (!background) wait_for_save();
}

void Checkpointer::wait_for_save() {
  const profile::Lap lap = context_.time(profile::Phase::save);
  if (latest_save_.valid()) std::exchange(latest_save_, {}).get();
}

void Checkpointer::load(const Path& directory) {
  const Path found = checkpoint::locate(directory);
  const auto on_disk = spill_reads();
  restore(parts(), checkpoint::read(found, {}, frozen_weights()),
          "the checkpoint " + io::quoted(found));
}

void Checkpointer::restore(const Parts& parts, const State& saved, const std::string& source) {
  warn_of_unused(parts, saved, source);
  const State* counts = saved.find("accelerator");
  TORCH_CHECK_VALUE(strategy_.world_size() == 1 || !counts || (*counts)["window"].is_none(), source,
                    " was saved within an accumulation window, which several ranks cannot take "
                    "up; load it in one process, call flush(), and save it again");
  context_.host().without_interrupts([&] {
    try {
      std::optional<State> to_train;
      if (const State* weights = saved.find(kTrainingWeights)) {
        to_train.emplace(saved).set("model", *weights);
      }
      checkpoint::restore(parts, to_train ? *to_train : saved, source);
    } catch (...) {
      executor_.after_load();  // What was put back came from a copy too.
      throw;
    }
    executor_.after_load();
  });
  const std::optional<std::string> why = why_runs_differ(context_.config, context_.device);
  if (why && context_.config.verbose)
    context_.host().print("Stoker: all state is restored, but " + *why + ".");
}

State Checkpointer::state_dict() {
  TORCH_CHECK_VALUE(!std::exchange(is_gathering_, true),
                    "an Accelerator is registered with itself, or with one that it has registered; "
                    "register the others with one of them, and save that one");
  const auto done = c10::make_scope_exit([&] { is_gathering_ = false; });
  return checkpoint::gather(parts());
}

void Checkpointer::load_state_dict(const State& state) {
  const auto on_disk = spill_copies();
  restore(parts(), state.snapshot(), "the state dict");
}

allocator::SpillGuard Checkpointer::spill_copies() const {
  return allocator::SpillGuard(executor_.spill_for_copies());
}

allocator::SpillGuard Checkpointer::spill_reads() const {
  if (!strategy_.placement()) return spill_copies();
  return allocator::SpillGuard(&allocator::Spill::in(context_.config.spill_dir));
}

}  // namespace stoker::engine
