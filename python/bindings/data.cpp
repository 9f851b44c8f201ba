// Python's loaders, behind the engine's interface.

#include "state.h"
#include "stoker/core/random.h"
#include "stoker/data/indexed.h"

namespace stoker::python {
namespace {

/// Around a `stoker._data.source.Source`, which keeps each batch's structure.
class PythonBatches final : public Batches {
 public:
  explicit PythonBatches(py::handle source) : source_(source) {}

  void configure(const data::Settings& settings) override {
    const py::gil_scoped_acquire gil;
    call("configure", data::Settings(settings));
  }

  void start(Position position) override {
    const py::gil_scoped_acquire gil;
    is_exhausted_ = false;
    call("start", position.epoch, position.batch);
  }

  std::optional<Tree> next() override {
    const py::gil_scoped_acquire gil;
    static const py::handle advance = interned("advance");
    const auto [leaves, is_last] =
        source_.get().attr(advance)().cast<std::pair<std::optional<Leaves>, bool>>();
    is_exhausted_ = is_last;
    return leaves ? std::optional(tree_of(*leaves)) : std::nullopt;
  }

  bool is_exhausted() const override { return is_exhausted_; }
  std::optional<int64_t> size() const override { return ask<std::optional<int64_t>>("size"); }
  std::string signature() const override { return ask<std::string>("signature"); }
  std::optional<int64_t> batch_size() const override {
    return ask<std::optional<int64_t>>("batch_size");
  }
  std::string fingerprint() const override { return ask<std::string>("fingerprint"); }
  bool skips_for_ranks() const override { return ask<bool>("skips_for_ranks"); }
  std::string method() const override { return ask<std::string>("method"); }
  State state_dict() const override { return get_state("state_dict"); }
  void load_state_dict(const State& state) override { set_state("load_state_dict", state); }
  State generators() const override { return get_state("generators"); }
  void set_generators(const State& state) override { set_state("set_generators", state); }

  void rest() override {
    const py::gil_scoped_acquire gil;
    call("rest");
  }

 private:
  py::object call(const char* method, const auto&... arguments) const {
    return source_.get().attr(method)(arguments...);
  }

  template <class Answer>
  Answer ask(const char* method) const {
    const py::gil_scoped_acquire gil;
    return call(method).template cast<Answer>();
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
  bool is_exhausted_ = false;
};

/// Around a `stoker._data.tensors.Gathered`.
std::shared_ptr<Batches> gathered(const py::object& source, int64_t batch_size, bool shuffle,
                                  bool drop_last, std::optional<at::Generator> generator) {
  const auto samples = [weak = WeakObject(source)] {
    const py::gil_scoped_acquire gil;
    const auto [tensors, rows] =
        weak.get().attr("samples")().cast<std::pair<Leaves, std::optional<at::Tensor>>>();
    return TensorSamples{tree_of(tensors), rows.value_or(at::Tensor())};
  };
  return changing_tensor_batches(samples,
                                 {batch_size, shuffle, drop_last, 0, std::move(generator)});
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<data::Settings>(module, "DataSettings")
      .def_readonly("turbo", &data::Settings::turbo)
      .def_readonly("num_workers", &data::Settings::num_workers)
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
}

}  // namespace stoker::python
