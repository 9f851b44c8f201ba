// Python's loaders, behind the engine's interface.

#include "bindings.h"
#include "stoker/core/random.h"
#include "stoker/data/digest.h"
#include "stoker/data/draw_log.h"
#include "stoker/data/indexed.h"

namespace stoker::python {
namespace {

/// Around a `stoker._data.source.PythonSource`.
class PythonBatches final : public Batches {
 public:
  using Count = std::optional<int64_t>;

  explicit PythonBatches(py::handle source) : source_(source) {}

  void configure(const data::Settings& settings) override { source_.call("configure", settings); }

  void start(Position position) override {
    is_on_last_ = false;
    is_training_ = position.epoch != kNoEpoch;
    source_.call("open", position.epoch, position.batch);
  }

  std::optional<Tree> next() override {
    const py::gil_scoped_acquire gil;
    static const py::handle advance = interned("advance");
    const auto [batches, is_last] = source_.get().attr(advance)().cast<std::pair<py::list, bool>>();
    is_on_last_ = is_last;
    if (batches.empty()) return std::nullopt;
    // A training batch goes back to Python as it is, and `step` then finds its tensors.
    return is_training_ ? carrying({}, batches[0]) : to_batch(batches[0]);
  }

  bool is_on_last() const override { return is_on_last_; }
  bool is_exhausted() const override { return is_on_last_ && source_.call<bool>("is_exhausted"); }
  Count size() const override { return source_.call<Count>("size"); }
  std::string signature() const override { return source_.call<std::string>("signature"); }
  Count batch_size() const override { return source_.call<Count>("batch_size"); }
  std::string fingerprint() const override { return source_.call<std::string>("fingerprint"); }
  bool skips_for_ranks() const override { return source_.call<bool>("skips_for_ranks"); }
  std::string method() const override { return source_.call<std::string>("method"); }
  Count workers() const override { return source_.call<Count>("workers"); }
  std::string digest(const Tree& latest) const override {
    return source_.call<std::string>("digest", latest);
  }
  bool may_hide_state(Position position) const override {
    return source_.call<bool>("may_hide_state", position.batch);
  }
  State state_dict() const override { return source_.state("state_dict", "the loader's state"); }
  void load_state_dict(const State& state) override { source_.call("load_state_dict", state); }
  State generators() const override { return source_.state("generators", "the loader's state"); }
  void set_generators(const State& state) override { source_.call("set_generators", state); }
  void release_workers() override { source_.call("release_workers"); }

 private:
  WeakObject source_;
  bool is_on_last_ = false;
  bool is_training_ = false;
};

/// Around a `stoker._data.tensors.Gathered`.
std::shared_ptr<Batches> gathered(const py::object& source, int64_t batch_size, bool shuffle,
                                  bool drop_last, std::optional<at::Generator> generator,
                                  bool seeds_once) {
  const auto samples = [weak = WeakObject(source)] {
    using Answer = std::tuple<std::vector<at::Tensor>, std::optional<int64_t>,
                              decltype(TensorSamples::rows_of)>;
    const auto [tensors, count, rows_of] = weak.call<Answer>("samples");
    return TensorSamples{Tree::List(tensors.begin(), tensors.end()), count, rows_of};
  };
  return changing_tensor_batches(samples, {batch_size, shuffle, drop_last, 0, std::move(generator)},
                                 seeds_once);
}

void bind_draw_log(py::module_& module) {
  using data::DrawLog, data::Twister;
  py::class_<Twister>(module, "Twister")
      .def(py::init(
          [](const decltype(Twister::words)& words, int64_t used, std::optional<double> normal) {
            return Twister{words, used, {normal, std::nullopt}};
          }))
      .def_static("of", guarded(&Twister::of))
      .def("put_in", guarded(&Twister::put_in))
      .def_readonly("words", &Twister::words)
      .def_readonly("used", &Twister::used)
      .def_property_readonly("normal", [](const Twister& twister) { return twister.normals[0]; });
  py::class_<DrawLog>(module, "DrawLog")
      .def(py::init(guarded([](const std::optional<at::Tensor>& places) {
        return places ? DrawLog(*places) : DrawLog();
      })))
      .def("note", &DrawLog::note)
      .def("has", &DrawLog::has)
      .def("recall", guarded(&DrawLog::recall))
      .def("state_dict", [](const DrawLog& log) {
        const State places = log.state_dict();
        return places.is_none() ? std::nullopt : std::optional(places.tensor());
      });
}

}  // namespace

void bind_data(py::module_& module) {
  bind_draw_log(module);
  py::class_<data::Settings>(module, "DataSettings")
      .def_readonly("turbo", &data::Settings::turbo)
      .def_property_readonly("keeps_own_workers",
                             [](const data::Settings& settings) {
                               return settings.num_workers == data::Settings::kOwnWorkers;
                             })
      .def_property_readonly("chooses_workers",
                             [](const data::Settings& settings) {
                               return settings.num_workers == data::Settings::kAutoWorkers;
                             })
      .def_readonly("is_read_alike", &data::Settings::is_read_alike)
      .def_readonly("is_probe", &data::Settings::is_probe)
      .def_readonly("prefetch_factor", &data::Settings::prefetch_factor)
      .def_readonly("rank", &data::Settings::rank)
      .def_readonly("ranks", &data::Settings::ranks)
      .def_property_readonly("pins", &data::Settings::pins)
      .def("workers", &data::Settings::workers);
  py::class_<Batches, std::shared_ptr<Batches>>(module, "Batches")
      .def(py::init([](const py::object& source) -> std::shared_ptr<Batches> {
        return std::make_shared<PythonBatches>(source);
      }));
  module.def("tensor_batches", guarded(&gathered));
  module.def("derive_seed", &derive_seed);
  module.def("sampled_checksum", &data::sampled_checksum);
  module.def("digest_of",
             guarded([](const at::Tensor& tensor) { return data::digest_of(tensor); }));
  module.def("warn_of_inexact_resume", guarded(&data::warn_of_inexact_resume));
}

}  // namespace stoker::python
