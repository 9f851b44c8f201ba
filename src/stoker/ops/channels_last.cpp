// In a channels-last scope, convolutions give channels-last outputs while the weights keep their
// layout. `x.view(batch, -1)` cannot be had from such an output, so it is made to work here.

#include "stoker/ops/channels_last.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/view.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

struct CopiedView {
  c10::VariableVersion counter;  ///< Shared by the base and all its views.
  uint32_t version;
};

thread_local std::vector<CopiedView> copied_views;

Routed<at::Tensor> view(const at::Tensor& self, c10::SymIntArrayRef size) {
  if (!is_plain_cpu(self) || self.is_contiguous() || self.is_inference()) return kNothingToDo;
  const c10::DimVector shape = at::infer_size_dv(C10_AS_INTARRAYREF_SLOW(size), self.numel());
  if (at::detail::computeStride(self.sizes(), self.strides(), shape)) return kNothingToDo;

  const at::Tensor copy = self.contiguous();
  c10::TensorImpl* tensor = self.unsafeGetTensorImpl();
  const bool is_intermediate = !self.is_leaf() || !self.requires_grad();
  if (self.storage().use_count() == 1 && is_intermediate) {
    // Nothing else looks at this memory, so the tensor can change its layout and be truly viewed.
    tensor->set_storage_keep_dtype(copy.storage());
    tensor->set_sizes_and_strides(copy.sizes(), copy.strides(), /*storage_offset=*/0);
  } else {
    copied_views.push_back(
        {tensor->version_counter(), tensor->version_counter().current_version()});
  }
  return copy.view(shape);
}

bool with_channels_last(const runtime::ScopeSettings& scope) { return scope.channels_last; }

const Route<at::_ops::view, &view, nullptr, &with_channels_last> kView;

}  // namespace

void check_copied_views() {
  const bool unchanged = std::ranges::all_of(std::exchange(copied_views, {}), [](const auto& view) {
    return view.counter.current_version() == view.version;
  });
  TORCH_CHECK(unchanged,
              "the model writes in place to a tensor after .view() of it, and the view had to be a "
              "copy because the tensor is channels-last; set channels_last=False");
}

void forget_copied_views() { copied_views.clear(); }

}  // namespace stoker::ops
