#pragma once

// Stoker's own kernels on NVIDIA's GPUs. They need no CUDA build of torch to link: tensors are raw
// pointers to them, and torch's streams are reached through its device-generic interface.

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <optional>
#include <string>

namespace stoker::kernels::cuda {
struct Job;
}

namespace stoker::runtime {

/// How the GPUs are reached.
struct CudaDriver {
  c10::DeviceType type;
  /// As 80 for Ampere. Nothing for a GPU that is not NVIDIA's.
  std::optional<int> (*capability)(int index);
  /// Returns an error's text, or null. It is itself null in a build without nvcc.
  const char* (*launch)(const kernels::cuda::Job& job, c10::Stream stream);
  /// Null where `launch` is.
  bool (*is_capturing)(c10::Stream stream);
};

/// For a device that stands in for a GPU. Kernels are checked again afterwards.
void use_cuda_driver(const CudaDriver& other);

/// Nothing for any other kind of device.
std::optional<int> cuda_capability(c10::Device device);

/// Why no kernel of Stoker's can run on this GPU, if none can.
std::optional<std::string> why_no_cuda_kernels(c10::Device device);

/// Queues the job on torch's current stream. Throws c10::Error if CUDA refuses it.
void launch(c10::Device device, const kernels::cuda::Job& job);

/// Whether work for the device now goes into a CUDA graph, so that the host must not wait for it.
/// A build without kernels cannot tell, and says no.
bool is_capturing(c10::Device device);

/// The GPU for which a kernel was last wanted, if any was. Asking starts no GPU.
std::optional<c10::Device> latest_gpu();

/// What `is_plain_cpu` is for the CPU.
bool is_plain_gpu(const at::Tensor& tensor);

/// Whether a kernel may run on a GPU: if it is built, and agrees with torch there.
class CudaKernel {
 public:
  /// `agrees(device)` runs the kernel beside torch on a small input, at first use on each device.
  constexpr CudaKernel(const char* name, bool (*agrees)(c10::Device))
      : name_(name), agrees_(agrees) {}

  /// A check waits for the GPU, so an unchecked kernel does not run while a CUDA graph is captured.
  bool runs_on(c10::Device device) const;

 private:
  bool check(c10::Device device) const;

  const char* name_;
  bool (*agrees_)(c10::Device);
  /// For each device, the driver's generation at the check; negative if it failed.
  mutable std::array<std::atomic<int>, 128> checked_{};
};

}  // namespace stoker::runtime
