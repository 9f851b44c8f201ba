// Python's loaders, behind the engine's interface.

#include "state.h"
#include "stoker/core/random.h"
#include "stoker/data/digest.h"
#include "stoker/data/draw_log.h"
#include "stoker/data/indexed.h"

namespace stoker::python {
namespace {

/// Around a `stoker._data.source.PythonSource`.
class PythonBatches final : public Batches {
 public:
  explicit PythonBatches(py::handle source) : source_(source) {}

  void configure(const data::Settings& settings) override {
    const py::gil_scoped_acquire gil;
    call("configure", data::Settings(settings));
  }

  void start(Position position) override {
    const py::gil_scoped_acquire gil;
    is_on_last_ = false;
    call("open", position.epoch, position.batch);
  }

  std::optional<Tree> next() override {
    const py::gil_scoped_acquire gil;
    static const py::handle advance = interned("advance");
    auto [batches, is_last] =
        source_.get().attr(advance)().cast<std::pair<std::vector<Tree>, bool>>();
    is_on_last_ = is_last;
    return batches.empty() ? std::nullopt : std::optional(std::move(batches.front()));
  }

  bool is_on_last() const override { return is_on_last_; }
  bool is_exhausted() const override { return is_on_last_ && ask<bool>("is_exhausted"); }
  std::optional<int64_t> size() const override { return ask<std::optional<int64_t>>("size"); }
  std::string signature() const override { return ask<std::string>("signature"); }
  std::optional<int64_t> batch_size() const override {
    return ask<std::optional<int64_t>>("batch_size");
  }
  std::string fingerprint() const override { return ask<std::string>("fingerprint"); }
  bool skips_for_ranks() const override { return ask<bool>("skips_for_ranks"); }
  std::string method() const override { return ask<std::string>("method"); }
  std::optional<int64_t> workers() const override { return ask<std::optional<int64_t>>("workers"); }
  std::string digest(const Tree& latest) const override {
    return ask<std::string>("digest", latest);
  }
  bool may_hide_state(Position position) const override {
    return ask<bool>("may_hide_state", position.batch);
  }
  State state_dict() const override { return get_state("state_dict"); }
  void load_state_dict(const State& state) override { set_state("load_state_dict", state); }
  State generators() const override { return get_state("generators"); }
  void set_generators(const State& state) override { set_state("set_generators", state); }

  void release_workers() override {
    const py::gil_scoped_acquire gil;
    call("rest");
  }

 private:
  py::object call(const char* method, const auto&... arguments) const {
    return source_.get().attr(method)(arguments...);
  }

  template <class Answer>
  Answer ask(const char* method, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    return call(method, arguments...).template cast<Answer>();
  }

  State get_state(const char* method) const {
    const py::gil_scoped_acquire gil;
    return to_state(call(method), "the loader's state");
  }

  void set_state(const char* method, const State& state) const {
    const py::gil_scoped_acquire gil;
    call(method, from_state(state));
  }

  WeakObject source_;
  bool is_on_last_ = false;
};

/// Around a `stoker._data.tensors.Gathered`.
std::shared_ptr<Batches> gathered(const py::object& source, int64_t batch_size, bool shuffle,
                                  bool drop_last, std::optional<at::Generator> generator,
                                  bool seeds_once) {
  const auto samples = [weak = WeakObject(source)] {
    const py::gil_scoped_acquire gil;
    using Answer = std::tuple<std::vector<at::Tensor>, std::optional<int64_t>,
                              decltype(TensorSamples::rows_of)>;
    const auto [tensors, count, rows_of] = weak.get().attr("samples")().cast<Answer>();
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
      .def("put_in", guarded([](const Twister& twister, const at::Generator& generator) {
             twister.put_in(generator);
           }))
      .def_readonly("words", &Twister::words)
      .def_readonly("used", &Twister::used)
      .def_property_readonly("normal", [](const Twister& twister) { return twister.normals[0]; });
  py::class_<DrawLog>(module, "DrawLog")
      .def(py::init(guarded([](const std::optional<at::Tensor>& places) {
        return places ? DrawLog(*places) : DrawLog();
      })))
      .def("note", &DrawLog::note)
      .def("has", &DrawLog::has)
      .def("recall", guarded([](DrawLog& log, int64_t read, const Twister& twister) {
             return log.recall(read, twister);
           }))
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
