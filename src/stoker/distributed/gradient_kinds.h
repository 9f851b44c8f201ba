#pragma once

// Which weights have a gradient on any rank. Each host knows that of its own, so the ranks tell
// each other on the CPU, and none waits for a GPU.

#include <span>
#include <unordered_map>

#include "stoker/distributed/mesh.h"
#include "stoker/distributed/placement.h"

namespace stoker::distributed {

/// That of a sum is the last of its terms'.
enum class GradientKind : uint8_t { none, sparse, dense };

GradientKind kind_of_gradient(const at::Tensor& weight);

class GradientKinds {
 public:
  /// `of_ranks` has a row of bytes for each rank of the job, with a kind for each parameter.
  GradientKinds(const DeviceMesh& device_mesh, const Placement& placement,
                std::span<const at::Tensor> parameters, const at::Tensor& of_ranks);

  /// Of the sum over all ranks that have a share in this one's gradient.
  GradientKind of(const at::Tensor& weight) const;

 private:
  std::unordered_map<const c10::TensorImpl*, GradientKind> kinds_;
};

}  // namespace stoker::distributed
