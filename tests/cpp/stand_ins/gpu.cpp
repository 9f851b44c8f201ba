// A stand-in GPU: torch's spare device type, with a bounded allocator of its own. Its ops run on
// the CPU, but it refuses tensors of mixed devices and runs out of memory as a real one does. It
// counts the host's waits, and races between its streams. It does not survive a fork. Load it
// before the first backward pass, in a process of its own.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <map>
#include <mutex>

#include "gpu_rules.h"
#include "timeline.h"

namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

/// Blocks from malloc, with their sizes.
struct Ledger {
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, live + static_cast<int64_t>(bytes) <= capacity,
                     "the stand-in GPU is out of memory");
    void* pointer = std::aligned_alloc(64, (bytes + 64) / 64 * 64);
    sizes[pointer] = bytes;
    peak = std::max(peak, live += static_cast<int64_t>(bytes));
    return pointer;
  }

  void give_back(void* pointer) {
    const std::scoped_lock lock(mutex);
    live -= static_cast<int64_t>(sizes.extract(pointer).mapped());
    std::free(pointer);
  }

  bool holds(const void* pointer) {
    const std::scoped_lock lock(mutex);
    return sizes.contains(const_cast<void*>(pointer));
  }

  std::mutex mutex;
  std::map<void*, size_t> sizes;
  int64_t capacity = int64_t{1} << 30;
  int64_t live = 0;
  int64_t peak = 0;
};

Ledger& device_memory = *new Ledger;
Ledger& pinned_memory = *new Ledger;
std::atomic<int64_t> bytes_in = 0;
std::atomic<int64_t> bytes_out = 0;
std::atomic<int64_t> bytes_on_side_streams = 0;
std::atomic<int64_t> waits = 0;  ///< For all that the main stream has been given.
Timeline& timeline = *new Timeline;
thread_local int current_stream = 0;
thread_local bool is_within_op = false;

/// Copies to pinned memory that were not waited for. They arrive only once the host does wait.
thread_local std::vector<std::pair<at::Tensor, at::Tensor>> late_copies;

void check_process() {
  static const pid_t first = getpid();
  TORCH_CHECK(getpid() == first, "Cannot re-initialize CUDA in forked subprocess");
}

void wait_for(Timeline::Moment moment) {
  TORCH_CHECK(!is_capturing, "operation not permitted when stream is capturing");
  if (moment.stream == 0 && moment.time == timeline.now(0).time) ++waits;
  timeline.host_waits(moment);
  if (moment.stream != 0) return;
  for (const auto& [to, values] : std::exchange(late_copies, {})) to.copy_(values);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    check_process();
    void* pointer = device_memory.take((bytes + 511) / 512 * 512);  // As torch's rounds up.
    timeline.allocate(pointer, current_stream);
    return {pointer, pointer, &free, kDevice};
  }
  static void free(void* block) {
    timeline.free(block);
    device_memory.give_back(block);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*block*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {
    device_memory.peak = device_memory.live;
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = device_memory.live;
    stats.allocated_bytes[0].peak = device_memory.peak;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    return {device_memory.capacity - device_memory.live, device_memory.capacity};
  }
};

/// Rounds up as torch's does.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = pinned_memory.take(std::bit_ceil(bytes));
    return {pointer, pointer, [](void* block) { pinned_memory.give_back(block); }, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device /*device*/) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
    return stream(1);
  }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream(1);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, static_cast<int>(next.id())));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (!*event) *event = new Timeline::Moment;
    moment_of(*event) = timeline.now(static_cast<int>(stream.id()));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Timeline::Moment*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    timeline.stream_waits(static_cast<int>(stream.id()), moment_of(event));
  }
  void recordDataPtrOnStream(const c10::DataPtr& block,
                             const c10::Stream& /*stream*/) const override {
    timeline.record_stream(block.get());
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(timeline.now(static_cast<int>(stream.id())));
  }
  void synchronizeEvent(void* event) const override { wait_for(moment_of(event)); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    for (const int stream : {0, 1}) wait_for(timeline.now(stream));
  }

  static Timeline::Moment& moment_of(void* event) { return *static_cast<Timeline::Moment*>(event); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
  /// Its ops run on the CPU, and so draw from that generator.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

/// The same memory, as a CPU tensor.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  check_process();
  timeline.use(tensor.storage().data(), current_stream);
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       at::TensorOptions(tensor.dtype()));
}

std::optional<at::Tensor> on_host(const std::optional<at::Tensor>& tensor) {
  return tensor ? std::optional(on_host(*tensor)) : std::nullopt;
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(kType),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const bool crosses = !is_within_op && from.is_cpu() != to.is_cpu();
  if (crosses) {
    const auto bytes = static_cast<int64_t>(to.nbytes());
    (to.is_cpu() ? bytes_out : bytes_in) += bytes;
    if (current_stream != 0) bytes_on_side_streams += bytes;
  }
  to.mutable_data_ptr();  // Ends any copy-on-write sharing.
  const at::AutoDispatchBelowADInplaceOrView unseen;
  if (crosses && non_blocking && to.is_cpu() && to.is_pinned()) {
    late_copies.emplace_back(to.zero_(), on_host(from).clone());
    return to;
  }
  on_host(to).copy_(on_host(from));
  if (crosses && !non_blocking) wait_for(timeline.now(current_stream));
  return to;
}

at::Scalar read_number(const at::Tensor& tensor) {
  const at::Tensor values = on_host(tensor);
  wait_for(timeline.now(current_stream));
  return values.item();
}

at::Tensor on_device(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const at::Tensor copy =
      empty(tensor.sizes(), tensor.scalar_type(), {}, {}, {}, tensor.suggest_memory_format());
  on_host(copy).copy_(tensor);
  return copy;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the op has this signature.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) return tensor;
  c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
  target.set_sizes_contiguous(sizes);
  if (tensor.nbytes() + tensor.storage_offset() * tensor.itemsize() > tensor.storage().nbytes()) {
    target.set_storage_keep_dtype(empty(sizes, tensor.scalar_type(), {}, {}, {}, {}).storage());
    target.set_storage_offset(0);
  }
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
  target.set_storage_keep_dtype(std::move(storage));
  strides.empty() ? target.set_sizes_contiguous(sizes)
                  : target.set_sizes_and_strides(sizes, strides);
  target.set_storage_offset(offset);
  return tensor;
}

at::Tensor reshape_alias(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, tensor.storage_offset());
}

at::Tensor view(const at::Tensor& tensor, at::IntArrayRef wanted) {
  const std::vector<int64_t> sizes = at::infer_size(wanted, tensor.numel());
  const auto strides = at::detail::computeStride(tensor.sizes(), tensor.strides(), sizes);
  TORCH_CHECK(strides, "view size is not compatible with input tensor's size and stride");
  return reshape_alias(tensor, sizes, strides.value_or(sizes));
}

void check_on_device(const at::Tensor& tensor, std::string_view op) {
  TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, op,
              ": expected all tensors to be on the same device, but one is on the CPU");
}

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                       at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, int64_t groups) {
  check_on_device(weight, "convolution");
  return on_device(at::convolution(on_host(input), on_host(weight), on_host(bias), stride, padding,
                                   dilation, transposed, output_padding, groups));
}

using Three = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Three on_device(const Three& three) {
  return {on_device(std::get<0>(three)), on_device(std::get<1>(three)),
          on_device(std::get<2>(three))};
}

Three convolution_backward(const at::Tensor& gradient, const at::Tensor& input,
                           const at::Tensor& weight, at::IntArrayRef stride,
                           at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                           at::IntArrayRef output_padding, int64_t groups,
                           std::array<bool, 3> wanted) {
  check_on_device(weight, "convolution_backward");
  const std::vector<int64_t> bias_sizes{gradient.size(1)};
  return on_device(at::convolution_backward(on_host(gradient), on_host(input), on_host(weight),
                                            bias_sizes, stride, padding, dilation, transposed,
                                            output_padding, groups, wanted));
}

/// The fallback would drop the changes to the running statistics.
Three batch_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                 const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& mean,
                 const std::optional<at::Tensor>& variance, bool training, double momentum,
                 double epsilon) {
  for (const auto& each : {weight, bias, mean, variance}) {
    check_on_device(each.value_or(at::Tensor()), "batch_norm");
  }
  return on_device(at::native_batch_norm(on_host(input), on_host(weight), on_host(bias),
                                         on_host(mean), on_host(variance), training, momentum,
                                         epsilon));
}

void by_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isTensor()) check_on_device(value.toTensor(), op.schema().name());
    for (const at::Tensor& each :
         value.isTensorList() ? value.toTensorVector() : std::vector<at::Tensor>()) {
      check_on_device(each, op.schema().name());
    }
  }
  check_has_kernel(op, *stack);
  const bool is_sized_by_values = has_size_from_values(op, *stack);
  struct Within {
    ~Within() { is_within_op = outer; }
    bool outer = std::exchange(is_within_op, true);
  } const within;
  at::native::cpu_fallback(op, stack);
  if (is_sized_by_values) wait_for(timeline.now(current_stream));
}

/// Only a GPU sums 16-bit operands into an fp32 result.
at::Tensor& wide_addmm(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                       at::ScalarType type, const at::Scalar& beta, const at::Scalar& alpha,
                       at::Tensor& result) {
  TORCH_CHECK(a.dtype() == b.dtype() && result.scalar_type() == type);
  at::Tensor values = on_host(result);
  at::addmm_out(values, on_host(addend), on_host(a).to(type), on_host(b).to(type), beta, alpha);
  return result;
}

at::Tensor& wide_mm(const at::Tensor& a, const at::Tensor& b, at::ScalarType type,
                    at::Tensor& result) {
  return wide_addmm(result, a, b, type, 0, 1, result);
}

c10::Dict<std::string, int64_t> counters() {
  c10::Dict<std::string, int64_t> all;
  all.insert("live", device_memory.live);
  all.insert("pinned", pinned_memory.live);
  all.insert("in", bytes_in.load());
  all.insert("out", bytes_out.load());
  all.insert("on_side_streams", bytes_on_side_streams.load());
  all.insert("waits", waits.load());
  return all;
}

[[maybe_unused]] const bool kIsRegistered = [] {
  c10::SetAllocator(kType, new DeviceAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

}  // namespace

TORCH_LIBRARY(stand_in, library) {
  library.def("counters", &counters);
  library.def("take_races", [] { return timeline.take_races(); });
  library.def("set_capturing", [](bool captures) { is_capturing = captures; });
  library.def("set_capacity", [](int64_t bytes) { device_memory.capacity = bytes; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_copy_from", &copy_from);
  library.impl("_copy_from_and_resize", &copy_from_and_resize);
  library.impl("_local_scalar_dense", &read_number);
  library.impl("resize_", &resize);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &view);
  library.impl("view_as_real", &at::native::view_as_real);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("set_.source_Storage",
               static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(&at::native::set_));
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("_reshape_alias", &reshape_alias);
  library.impl("convolution_overrideable", &convolution);
  library.impl("convolution_backward_overrideable", &convolution_backward);
  library.impl("native_batch_norm", &batch_norm);
  library.impl("addmm.dtype_out", &wide_addmm);
  library.impl("mm.dtype_out", &wide_mm);
  // CUDA has these, and Stoker asks whether a device does.
  for (const char* name : {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&by_the_cpu>());
  }
  // torch lets a weight keep its object only among the devices that it knows.
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return true; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&by_the_cpu>());
}
