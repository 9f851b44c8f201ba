#pragma once

#include "stoker/dispatch/graph.h"
#include "stoker/distributed/device_mesh.h"
#include "stoker/distributed/placement.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::distributed {

/// All-reduces gradients over the ranks that have the same weight, a bucket at a time and in one
/// order. The last backward pass of a window starts each all-reduce as soon as its bucket is full.
class Buckets {
 public:
  /// With `is_frugal`, one bucket at a time is in memory, and none starts early.
  Buckets(DeviceMesh& device_mesh, const Placement& placement, bool is_frugal);

  /// Sums start early for as long as the result lives.
  std::unique_ptr<dispatch::GradientHooks> watch_backward(std::span<const at::Tensor> parameters);

  /// Whether a gradient has changed since its all-reduce started.
  bool is_stale() const;

  /// Leaves the sums in `grad`, for each weight that has a gradient on any rank. With `again`,
  /// which must be the same on every rank, the early all-reduces are not used.
  void finish(std::span<const at::Tensor> parameters, bool again);

 private:
  struct Sent {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient;
    memory::Version version;
  };

  struct Bucket {
    ProcessGroup* group;
    std::vector<at::Tensor> weights;
    int64_t numel = 0;
    size_t arrived = 0;
    std::vector<Sent> sent;
    ProcessGroup::Pending reduced;
  };

  void lay_out(std::span<const at::Tensor> parameters);
  static void start(Bucket& bucket);
  void write_back(Bucket& bucket) const;

  DeviceMesh& device_mesh_;
  const Placement& placement_;
  bool is_frugal_;
  std::vector<Bucket> buckets_;
  size_t started_ = 0;
};

}  // namespace stoker::distributed
