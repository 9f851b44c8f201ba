#include "stoker/distributed/gradient_kinds.h"

#include <algorithm>
#include <map>

namespace stoker::distributed {

GradientKind kind_of_gradient(const at::Tensor& weight) {
  if (!weight.grad().defined()) return GradientKind::none;
  return weight.grad().is_sparse() ? GradientKind::sparse : GradientKind::dense;
}

GradientKinds::GradientKinds(const DeviceMesh& device_mesh, const Placement& placement,
                             std::span<const at::Tensor> parameters, const at::Tensor& of_ranks) {
  const auto rows = of_ranks.accessor<const uint8_t, 2>();
  std::map<Axes, std::vector<int64_t>> peers;
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    // Ranks along "fsdp" each have a gradient of the whole, and others only of their own part.
    const Split* split = placement.find(parameters[i]);
    Axes axes = gradient_axes();
    std::erase_if(
        axes, [&](Axis axis) { return axis != Axis::fsdp && split && split->spec.dim_of(axis); });
    const auto [known, is_new] = peers.try_emplace(axes);
    if (is_new) known->second = device_mesh.mesh().peers(axes, device_mesh.rank());
    GradientKind& kind = kinds_[parameters[i].unsafeGetTensorImpl()];
    for (const int64_t peer : known->second)
      kind = std::max(kind, static_cast<GradientKind>(rows[peer][i]));
  }
}

GradientKind GradientKinds::of(const at::Tensor& weight) const {
  const auto found = kinds_.find(weight.unsafeGetTensorImpl());
  return found == kinds_.end() ? GradientKind::none : found->second;
}

}  // namespace stoker::distributed
