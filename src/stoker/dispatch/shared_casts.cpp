#include "stoker/dispatch/shared_casts.h"

#include <ATen/ops/_lazy_clone.h>
#include <ATen/ops/_to_copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/_to_copy_ops.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/route.h"
#include "stoker/hardware/device.h"

namespace stoker::dispatch {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct EarlierCast {
  /// Undefined if it is gone, or is no longer what a new cast would be.
  at::Tensor if_current(const at::Tensor& source, at::ScalarType type) const {
    const at::Tensor found(cast.lock());
    const bool is_current = found.defined() && found._version() == 0 &&
                            found.scalar_type() == type && can_copy_on_write(found.storage()) &&
                            source._version() == version && source.const_data_ptr() == data;
    return is_current ? found : at::Tensor();
  }

  WeakTensor weight;  ///< Keeps another tensor from getting its address.
  const void* data;
  int64_t version;
  WeakTensor cast;
};

thread_local std::unordered_map<const c10::TensorImpl*, EarlierCast> earlier_casts;

bool is_weight_under_autocast(const at::Tensor& tensor, std::optional<at::ScalarType> type) {
  if (!type || tensor.is_cpu() || !tensor.requires_grad() || !tensor.is_leaf() || tensor.dim() < 2)
    return false;
  const ScopeSettings* scope = current_scope();
  if (!scope || scope->autocast != type || running_backward() >= 0 ||
      c10::InferenceMode::is_enabled() || tensor.is_inference()) {
    return false;
  }
  // A write to shared memory copies it on the default stream, where no CUDA graph is captured.
  return current_stream(tensor.device()) ==
         c10::impl::VirtualGuardImpl(tensor.device().type()).getDefaultStream(tensor.device());
}

at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> type,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<at::MemoryFormat> format) {
  const auto by_torch = [&] {
    return at::compositeexplicitautograd::_to_copy(self, type, layout, device, pin_memory,
                                                   non_blocking, format);
  };
  if (!type || !is_weight_under_autocast(self, type) ||
      device.value_or(self.device()) != self.device() ||
      format.value_or(at::MemoryFormat::Preserve) != at::MemoryFormat::Preserve) {
    return by_torch();
  }
  if (const auto earlier = earlier_casts.find(self.unsafeGetTensorImpl());
      earlier != earlier_casts.end()) {
    const at::Tensor cast = earlier->second.if_current(self, *type);
    if (cast.defined()) return at::_lazy_clone(cast);
  }
  at::Tensor cast = by_torch();
  earlier_casts.insert_or_assign(
      self.unsafeGetTensorImpl(),
      EarlierCast{WeakTensor(self.getIntrusivePtr()), self.const_data_ptr(), self._version(),
                  WeakTensor(cast.getIntrusivePtr())});
  return cast;
}

[[maybe_unused]] const int kSharedCastsRoute = add_route("shared casts", [] {
  for (const c10::DispatchKey key : {c10::DispatchKey::CUDA, c10::DispatchKey::PrivateUse1})
    detail::register_kernel<at::_ops::_to_copy>(key, TORCH_FN(to_copy));
});

}  // namespace

void forget_shared_casts() { earlier_casts.clear(); }

}  // namespace stoker::dispatch
