#include "stoker/dispatch/marks.h"

#include <torch/csrc/autograd/variable.h>

namespace stoker::dispatch {
namespace {

constexpr const char* kVisitName = "visiting weight";

/// TensorImpl has no setter for its keys.
c10::DispatchKeySet& keys_of(const at::Tensor& tensor) {
  struct Protected : c10::TensorImpl {
    static constexpr auto keys() { return &Protected::key_set_; }
  };
  return tensor.unsafeGetTensorImpl()->*Protected::keys();
}

}  // namespace

void mark(const at::Tensor& tensor) { keys_of(tensor) = tensor.key_set() | kMark; }
void unmark(const at::Tensor& tensor) { keys_of(tensor) = tensor.key_set() - kMark; }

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

const MarkOwner* owner_of(c10::ArrayRef<c10::IValue> values) {
  for (const MarkOwner* owner : {owner_of_deferred.load(), owner_of_offloaded.load()}) {
    if (!owner) continue;
    bool is_owned = false;
    for_each_tensor(values,
                    [&](const at::Tensor& tensor) { is_owned = is_owned || owner->owns(tensor); });
    if (is_owned) return owner;
  }
  return nullptr;
}

void name_as_visit(const at::Tensor& copy) { torch::autograd::impl::set_name(copy, kVisitName); }
bool is_visit(const at::TensorBase& tensor) { return tensor.name() == kVisitName; }

}  // namespace stoker::dispatch
