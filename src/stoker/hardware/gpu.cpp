#include "stoker/hardware/gpu.h"

#include <dlfcn.h>

#include <array>

#include "stoker/core/errors.h"
#include "stoker/hardware.h"

namespace stoker {
namespace {

constexpr int kSuccess = 0;
constexpr int kNoLibrary = 12;  // NVML's own codes.
constexpr int kNoFunction = 13;
constexpr int kMultiprocessorClock = 1;

/// A C library whose functions return a status. It stays loaded.
class Library {
 public:
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_LAZY)) {}

  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    if (!handle_) return kNoLibrary;
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(handle_, name));
    return function ? function(arguments...) : kNoFunction;
  }

  /// For a function whose last argument receives a number.
  template <class Number>
  std::optional<int64_t> ask(const char* name, auto... arguments) const {
    Number number = 0;
    return call(name, arguments..., &number) == kSuccess ? std::optional<int64_t>(number)
                                                         : std::nullopt;
  }

 private:
  void* handle_;
};

const Library& driver() {
  static const Library library("libcuda.so.1");
  return library;
}

const Library& nvml() {
  static const Library library("libnvidia-ml.so.1");
  return library;
}

int cuda_device(int index) {
  int device = index;
  driver().call("cuDeviceGet", &device, index);
  return device;
}

/// As "8-4-4-4-12" hexadecimal digits.
std::string uuid_of(int index) {
  std::array<unsigned char, 16> bytes{};
  TORCH_CHECK(driver().call("cuDeviceGetUuid_v2", bytes.data(), cuda_device(index)) == kSuccess,
              "the CUDA driver gives no UUID for GPU ", index, "; it needs version 11.4 or later");
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += {"0123456789abcdef"[bytes[i] >> 4], "0123456789abcdef"[bytes[i] & 15]};
  }
  return text;
}

/// `index` is CUDA's, which CUDA_VISIBLE_DEVICES changes. NVML's own may differ.
void* nvml_handle_of(int index) {
  TORCH_CHECK_VALUE(index >= 0 && index < gpu_count(), "there is no GPU ", index, ": CUDA finds ",
                    gpu_count(), ", numbered from 0");
  static const int started = nvml().call("nvmlInit_v2");
  TORCH_CHECK(started == kSuccess, "NVML (libnvidia-ml.so.1) ",
              started == kNoLibrary ? "is not installed" : c10::str("failed with code ", started),
              "; check that nvidia-smi works");
  const std::string uuid = uuid_of(index);
  for (const char* kind : {"GPU-", "MIG-"}) {
    void* handle = nullptr;
    if (nvml().call("nvmlDeviceGetHandleByUUID", (kind + uuid).c_str(), &handle) == kSuccess)
      return handle;
  }
  TORCH_CHECK(false, "NVML does not know GPU ", index, ", whose UUID is ", uuid,
              "; check that nvidia-smi lists it");
}

enum Attribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76 };

/// 0 if the driver does not tell.
int attribute(int index, int which) {
  int value = 0;
  return driver().call("cuDeviceGetAttribute", &value, which, cuda_device(index)) == kSuccess
             ? value
             : 0;
}

/// For drivers that do not count them, as in MIG. The table is that of NVIDIA's CUDA samples.
std::optional<int64_t> cores_by_architecture(int index) {
  const int capability = compute_capability(index).value_or(0);
  const bool has_64 = capability == 60 || (capability >= 70 && capability <= 80);
  const int64_t cores = attribute(index, kMultiprocessors) * (has_64 ? 64 : 128);
  return cores > 0 && capability >= 50 ? std::optional(cores) : std::nullopt;
}

}  // namespace

int gpu_count() {
  if (driver().call("cuInit", 0U) != kSuccess) return 0;
  return static_cast<int>(driver().ask<int>("cuDeviceGetCount").value_or(0));
}

std::optional<int> compute_capability(int device_num) {
  if (device_num < 0 || device_num >= gpu_count()) return std::nullopt;
  return 10 * attribute(device_num, kMajor) + attribute(device_num, kMinor);
}

std::optional<double> get_tflops(int device_num, bool highest_clock) {
  if (device_num >= 0 && gpu_count() == 0) return std::nullopt;
  void* handle = nvml_handle_of(device_num);
  std::optional<int64_t> cores = nvml().ask<unsigned>("nvmlDeviceGetNumGpuCores", handle);
  if (!cores) cores = cores_by_architecture(device_num);
  const char* query = highest_clock ? "nvmlDeviceGetMaxClockInfo" : "nvmlDeviceGetClockInfo";
  const std::optional<int64_t> mhz = nvml().ask<unsigned>(query, handle, kMultiprocessorClock);
  if (!cores || !mhz) return std::nullopt;  // The driver does not tell a MIG instance's clocks.
  return 2e-6 * static_cast<double>(*cores * *mhz);
}

std::string get_gpu_stats(int device_num) {
  if (gpu_count() == 0)
    return "CUDA available: no\nThere is no GPU " + std::to_string(device_num) + ".";
  std::string text = "CUDA available: yes\n";
  try {
    void* handle = nvml_handle_of(device_num);
    std::array<char, 96> name{};
    nvml().call("nvmlDeviceGetName", handle, name.data(), static_cast<unsigned>(name.size() - 1));
    // The newest that the driver runs.
    const int64_t version = driver().ask<int>("cuDriverGetVersion").value_or(0);
    text += c10::str("Name: ", name.data(), "\nIndex: ", device_num,
                     "\nCUDA version: ", version / 1000, '.', version % 1000 / 10);
    std::array<uint64_t, 3> total_free_used{};
    if (nvml().call("nvmlDeviceGetMemoryInfo", handle, total_free_used.data()) != kSuccess)
      return text + "\nVRAM: not told by the driver";
    const auto total = static_cast<double>(total_free_used[0]);
    const auto free = static_cast<double>(total_free_used[1]);
    return text + c10::str("\nTotal VRAM: ", format_bytes(total),
                           "\nUsed VRAM: ", format_bytes(total - free),
                           "\nFree VRAM: ", format_bytes(free));
  } catch (const c10::Error& error) {
    return text + "But " + message_of(error) + ".";
  }
}

}  // namespace stoker
