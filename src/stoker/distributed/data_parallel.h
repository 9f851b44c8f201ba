#pragma once

// Data parallelism: what keeps the replicas of a model the same.

#include <mutex>

#include "stoker/dispatch/graph.h"
#include "stoker/distributed/comm/coordinator.h"
#include "stoker/distributed/gradient_kinds.h"
#include "stoker/distributed/mesh.h"
#include "stoker/distributed/placement.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::distributed {

/// All-reduces gradients over the ranks that have the same weight, a bucket at a time and in one
/// order. The last backward pass of a window starts each all-reduce as soon as its bucket is full.
class Buckets {
 public:
  /// With `is_frugal`, one bucket at a time is in memory, and none starts early.
  Buckets(DeviceMesh& device_mesh, const Placement& placement, bool is_frugal);

  bool can_start_early() const { return !is_frugal_ && started_ == 0; }

  /// Sums start early for as long as the result lives.
  std::unique_ptr<dispatch::GradientHooks> watch_backward(std::span<const at::Tensor> parameters);

  /// These start the sums with the gradients as they are: all, or those that a watch has left.
  void start_all(std::span<const at::Tensor> parameters);
  void start_rest();

  /// Whether a gradient has changed since its all-reduce started.
  bool is_stale() const;

  /// Leaves the sums in `grad`, for each weight that has a gradient on any rank. With `again`,
  /// which must be the same on every rank, the early all-reduces are not used.
  void finish(std::span<const at::Tensor> parameters, const GradientKinds& kinds, bool again);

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
  void start_next();
  static void start(Bucket& bucket);
  void write_back(Bucket& bucket, const GradientKinds& kinds) const;

  DeviceMesh& device_mesh_;
  const Placement& placement_;
  bool is_frugal_;
  std::vector<Bucket> buckets_;
  size_t started_ = 0;
  std::mutex hooks_mutex_;
};

/// Keeps a model's buffers the same on the ranks that see different samples.
class Buffers {
 public:
  Buffers(Coordinator& coordinator, DeviceMesh& device_mesh, at::Device device)
      : coordinator_(coordinator), device_mesh_(device_mesh), device_(device) {}

  /// Every rank calls it, and gets the values of its peer number `from`. A large buffer is sent
  /// only if some rank has changed it. One whose size differs among the ranks is a cache, and
  /// stays.
  void broadcast(const NamedTensors& buffers, int64_t from);

 private:
  struct Seen {
    const void* address;
    memory::Version version;
  };

  bool may_have_changed(const std::string& name, const at::Tensor& buffer) const;

  Coordinator& coordinator_;
  DeviceMesh& device_mesh_;
  at::Device device_;
  std::unordered_map<std::string, Seen> seen_;
};

}  // namespace stoker::distributed
