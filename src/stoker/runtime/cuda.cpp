#include "stoker/runtime/cuda.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/env.h>

#include "stoker/core/errors.h"
#include "stoker/core/span.h"
#include "stoker/core/tensors.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/gpu.h"
#include "stoker/kernels/cuda/launch.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::runtime {
namespace {

/// torch calls AMD's GPUs "cuda" too.
std::optional<int> capability_of_real_gpu(int index) {
  return at::Context::hasROCM() ? std::nullopt : compute_capability(index);
}

#if STOKER_WITH_CUDA
const char* launch_on_real_gpu(const kernels::cuda::Job& job, c10::Stream stream) {
  return kernels::cuda::launch(job, stream.device_index(), stream.native_handle());
}
bool is_real_gpu_capturing(c10::Stream stream) {
  return kernels::cuda::is_capturing(stream.device_index(), stream.native_handle());
}
CudaDriver driver{c10::kCUDA, &capability_of_real_gpu, &launch_on_real_gpu, &is_real_gpu_capturing};
#else
CudaDriver driver{c10::kCUDA, &capability_of_real_gpu, nullptr, nullptr};
#endif

std::atomic<int> driver_generation = 1;
std::atomic<c10::DeviceIndex> latest_index = -1;

}  // namespace

void use_cuda_driver(const CudaDriver& other) {
  driver = other;
  ++driver_generation;
}

std::optional<int> cuda_capability(c10::Device device) {
  return device.type() == driver.type ? driver.capability(std::max<int>(device.index(), 0))
                                      : std::nullopt;
}

std::optional<std::string> why_no_cuda_kernels(c10::Device device) {
  if (!cuda_capability(device)) return "Stoker has none for this device";
  if (!driver.launch) return "Stoker was built without nvcc";
  if (c10::utils::get_env("STOKER_CUDA") == "0") return "STOKER_CUDA=0";
  return std::nullopt;
}

void launch(c10::Device device, const kernels::cuda::Job& job) {
  if (std::visit([](const auto& one) { return one.blocks(); }, job.which) == 0) return;
  const Span in_trace(*std::visit([](const auto& one) { return &typeid(one); }, job.which));
  const c10::DeviceGuard on_device(device);
  const char* error = driver.launch(job, current_stream(device));
  TORCH_CHECK(!error, "CUDA refused a kernel of Stoker's: ", error);
}

bool is_capturing(c10::Device device) {
  if (!driver.is_capturing || !cuda_capability(device)) return false;
  const c10::DeviceGuard on_device(device);
  return driver.is_capturing(current_stream(device));
}

std::optional<c10::Device> latest_gpu() {
  const c10::DeviceIndex index = latest_index;
  return index < 0 ? std::nullopt : std::optional(c10::Device(driver.type, index));
}

bool is_plain_gpu(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({Key::CUDA, Key::AutogradCUDA, Key::AutocastCUDA,
                                        Key::PrivateUse1, Key::AutocastPrivateUse1,
                                        Key::ADInplaceOrView, kInterceptKey});
  return tensor.defined() && tensor.device().type() == driver.type &&
         kPlain.isSupersetOf(tensor.key_set());
}

bool CudaKernel::runs_on(c10::Device device) const {
  latest_index = device.index();
  // Threads that race here all reach the same answer.
  std::atomic<int>& checked = checked_.at(device.index());
  if (const int now = driver_generation; std::abs(checked) != now) {
    if (is_capturing(device)) return false;
    checked = check(device) ? now : -now;
  }
  return checked > 0;
}

bool CudaKernel::check(c10::Device device) const {
  if (why_no_cuda_kernels(device)) return false;
  std::string fault = "disagrees with torch";
  try {
    if (passes_check([&] { return agrees_(device); })) return true;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    fault = "does not run (" + message_of(error) + ")";
  }
  note_failed_check(
      c10::str("the CUDA ", name_, " kernel ", fault, " on ", device, " and is not used"));
  return false;
}

}  // namespace stoker::runtime
