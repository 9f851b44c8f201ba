// The one file that nvcc compiles: the ThreadBlock of thread_block.h, and a kernel for each job.

#include <cuda_runtime.h>

#include "stoker/kernels/cuda/launch.h"

namespace stoker::kernels::cuda {
namespace {

constexpr int kWarp = 32;
constexpr size_t kLargestArguments = 4096;

template <int Threads>
struct GpuThreadBlock {
  static_assert(Threads % kWarp == 0);

  template <class Value>
  struct PerThread {
    __device__ Value& operator[](int /*thread*/) { return own; }

    Value own;
  };

  template <class Work>
  __device__ __forceinline__ void for_each_thread(const Work& work) const {
    work(static_cast<int>(threadIdx.x));
  }

  template <class Combine, class Term>
  __device__ __forceinline__ auto reduce(Combine combine, const Term& term) const {
    auto value = term(static_cast<int>(threadIdx.x));
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_down_sync(~0U, value, distance));
    }
    __shared__ decltype(value) of_warps[Threads / kWarp];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < Threads / kWarp; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();  // The next call writes them again.
    return value;
  }
};

template <class OneJob>
__global__ void __launch_bounds__(OneJob::kThreads) kernel(const __grid_constant__ OneJob job) {
  job.run(GpuThreadBlock<OneJob::kThreads>{}, blockIdx.x);
}

template <class OneJob>
cudaError_t launch_one(const OneJob& job, cudaStream_t stream) {
  static_assert(sizeof job <= kLargestArguments);
  void* arguments[] = {const_cast<OneJob*>(&job)};
  return cudaLaunchKernel(&kernel<OneJob>, static_cast<unsigned>(job.blocks()), OneJob::kThreads,
                          arguments, 0, stream);
}

}  // namespace

const char* launch(const Job& job, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    status = std::visit(
        [=](const auto& one) { return launch_one(one, static_cast<cudaStream_t>(stream)); },
        job.which);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

bool is_capturing(int device, void* stream) {
  // The call fails for the default stream while another one is captured.
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return cudaSetDevice(device) != cudaSuccess ||
         cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) != cudaSuccess ||
         status != cudaStreamCaptureStatusNone;
}

}  // namespace stoker::kernels::cuda
