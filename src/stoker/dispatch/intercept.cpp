#include "stoker/dispatch/intercept.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

namespace stoker::dispatch {
namespace {

/// The only key above autograd that torch leaves free to be a mode.
constexpr c10::DispatchKey kOpModeKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

BoxedOp::Handler channels_last_handler = nullptr;
BoxedOp::Handler op_mode_handler = nullptr;

void on_intercepted_tensor(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const BoxedOp op(handle, *stack);
  const Interceptor* const interceptor = interceptor_of(op.arguments());
  interceptor ? interceptor->run(op) : channels_last_handler(op);
}

void on_op_in_mode(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const NoOpModeGuard inside;
  op_mode_handler(BoxedOp(handle, *stack));
}

template <c10::KernelFunction::BoxedKernelFunction* Fallback>
void register_fallback(c10::DispatchKey key) {
  // Never destroyed: that would unregister the fallback while other threads may still call it.
  static auto& library = *new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
}

/// TensorImpl has no setter for its keys.
c10::DispatchKeySet& keys_of(const at::Tensor& tensor) {
  struct Protected : c10::TensorImpl {
    static constexpr auto keys() { return &Protected::key_set_; }
  };
  return tensor.unsafeGetTensorImpl()->*Protected::keys();
}

}  // namespace

BoxedOp::BoxedOp(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : op_(op), schema_(op.schema()), stack_(stack) {}

bool BoxedOp::is_pointwise() const { return op_.hasTag(at::Tag::pointwise); }

void BoxedOp::run() const { op_.callBoxed(stack_); }

at::Tensor BoxedOp::result() const {
  torch::jit::Stack copy(arguments().begin(), arguments().end());
  op_.callBoxed(copy);
  return std::move(copy.front()).toTensor();
}

at::Tensor BoxedOp::result_of_composite() const {
  torch::jit::Stack copy(arguments().begin(), arguments().end());
  op_.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, copy);
  return std::move(copy.front()).toTensor();
}

void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue entry = list.get(i);
      replace_tensors(entry, change);
      list.set(i, entry);
    }
    value = list;
  }
}

bool has_kernel(const char* op, const at::Tensor& tensor) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(op, "").hasKernelForDispatchKey(
      tensor.options().computeDispatchKey());
}

void start_intercepting(const at::Tensor& tensor) {
  keys_of(tensor) = tensor.key_set() | c10::DispatchKeySet(kInterceptKey);
}

void stop_intercepting(const at::Tensor& tensor) {
  keys_of(tensor) = tensor.key_set() - c10::DispatchKeySet(kInterceptKey);
}

const Interceptor* interceptor_of(c10::ArrayRef<c10::IValue> values) {
  for (const Interceptor* each : {deferred_interceptor.load(), offloaded_interceptor.load()}) {
    if (!each) continue;
    bool is_owned = false;
    for_each_tensor(values,
                    [&](const at::Tensor& tensor) { is_owned = is_owned || each->owns(tensor); });
    if (is_owned) return each;
  }
  return nullptr;
}

void install_interception(BoxedOp::Handler channels_last) {
  channels_last_handler = channels_last;
  register_fallback<&on_intercepted_tensor>(kInterceptKey);
}

void OpModeGuard::install(BoxedOp::Handler handler) {
  static std::once_flag once;
  std::call_once(once, [&] {
    op_mode_handler = handler;
    register_fallback<&on_op_in_mode>(kOpModeKey);
  });
}

bool OpModeGuard::is_active() { return c10::impl::tls_is_dispatch_key_included(kOpModeKey); }

OpModeGuard::OpModeGuard() {
  thread_local std::weak_ptr<c10::impl::IncludeDispatchKeyGuard> of_thread;
  key_ = of_thread.lock();
  if (!key_) of_thread = key_ = std::make_shared<c10::impl::IncludeDispatchKeyGuard>(kOpModeKey);
}

NoOpModeGuard::NoOpModeGuard() : ExcludeDispatchKeyGuard(kOpModeKey) {}

}  // namespace stoker::dispatch
