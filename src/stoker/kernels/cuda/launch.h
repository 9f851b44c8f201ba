#pragma once

#include <variant>

#include "stoker/kernels/cuda/cross_entropy.h"
#include "stoker/kernels/cuda/dequantize.h"
#include "stoker/kernels/cuda/norm.h"
#include "stoker/kernels/cuda/update.h"

namespace stoker::kernels::cuda {

template <class... Rules>
std::variant<SumOfSquares, FinishNorm, ClipToNorm, CrossEntropy, CrossEntropyBackward,
             CrossEntropyInPlace, Dequantize, Update<Rules>...>
jobs_for(std::variant<Rules...> rules);

/// Any job. A rule gets its kernel by being listed in kernels::Rule.
struct Job {
  decltype(jobs_for(Rule())) which;
};

/// Queues a job that has blocks on a cudaStream_t. Returns CUDA's error, or null. Only a build with
/// nvcc defines it.
const char* launch(const Job& job, int device, void* stream);

/// Whether the stream's work is being recorded for a CUDA graph.
bool is_capturing(int device, void* stream);

}  // namespace stoker::kernels::cuda
