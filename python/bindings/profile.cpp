#include "bindings.h"
#include "stoker/profiling.h"

namespace stoker::python {

void bind_profile(py::module_& module) {
  using Result = BenchmarkResult;
  py::class_<Result>(module, "BenchmarkResult", "How long one call takes.")
      .def_readonly("mean_ms", &Result::mean_ms)
      .def_readonly("median_ms", &Result::median_ms)
      .def_readonly("std_ms", &Result::std_ms)
      .def_readonly("min_ms", &Result::min_ms)
      .def_readonly("max_ms", &Result::max_ms)
      .def_readonly("throughput", &Result::throughput)
      .def_readonly("batch_size", &Result::batch_size)
      .def_readonly("n_runs", &Result::n_runs)
      .def("__repr__", &Result::text);
  module.def(
      "benchmark",
      guarded([](const py::function& work, int64_t batch_size, int64_t n_runs, int64_t n_warmup) {
        return benchmark([&] { work(); }, batch_size, n_runs, n_warmup);
      }),
      py::arg("fn"), py::arg("batch_size"), py::arg("n_runs") = 100, py::arg("n_warmup") = 10,
      "Times `n_runs` calls of `fn()` after `n_warmup` others, with any GPU's work.");
  module.def("compare_speedup", guarded([](const Result& baseline, const Result& other) {
               return compare_speedup(baseline, other, python_host());
             }),
             py::arg("baseline"), py::arg("other"),
             "Prints both, and returns how many times as fast `other` is for each sample.");

  py::class_<Trace>(module, "Trace", "The steps that `profile_training` records.")
      .def(py::init(guarded([](int64_t active_steps, const Path& path, int64_t warmup_steps) {
        return with_os_errors([&] {
          return std::make_unique<Trace>(active_steps, path, warmup_steps, python_host());
        });
      })))
      .def("step", guarded(raising_os_errors(&Trace::step)), "Ends a step.")
      .def("finish", guarded(raising_os_errors(&Trace::finish)),
           "Stops recording, and writes the file.")
      .def("print_top", guarded(raising_os_errors(&Trace::print_top)), py::arg("n") = 10,
           "Finishes, and prints the phases and the `n` costliest ops and kernels.")
      .def("phases", guarded(raising_os_errors(&Trace::phases)),
           "Finishes, and gives the milliseconds in each phase over all steps.")
      .def_property_readonly("steps", &Trace::steps);

  module.def("reset_pool_peak", &reset_pool_peak);
  module.def("pool_stats", [] {
    const auto [live, peak, held] = pool_stats();
    return std::tuple(live, peak, held);
  });
}

}  // namespace stoker::python
