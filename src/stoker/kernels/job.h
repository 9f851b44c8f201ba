#pragma once

#include "stoker/core/span.h"
#include "stoker/hardware/cpu.h"

namespace stoker::kernels {

/// Runs a job with the kernel that was built for the vectors of `isa`.
///
/// A job is a struct of raw pointers and sizes that declares `template <Isa> void run() const`.
/// Its source file under cpu/ is compiled once per kind of vector and defines `run<kIsa>()`.
/// No job's result depends on the number of threads.
template <class Job>
void run([[maybe_unused]] Isa isa, const Job& job) {
  const Span in_trace(typeid(Job));
#ifdef __x86_64__
  if (includes(isa, Isa::avx512)) return job.template run<Isa::avx512>();
  if (includes(isa, Isa::avx2)) return job.template run<Isa::avx2>();
#endif
  job.template run<Isa::portable>();
}

template <class Integer>
constexpr Integer divide_up(Integer value, auto divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, auto multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace stoker::kernels
