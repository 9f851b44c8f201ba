#pragma once

#include <ATen/core/stack.h>

#include <unordered_set>

#include "stoker/distributed/mesh.h"
#include "stoker/distributed/placement.h"
#include "stoker/memory/train_state.h"

namespace stoker::distributed {

class MeshMode;

/// Runs the ops that read a weight which is split over "tp".
///
/// A linear layer or an embedding computes on its shard, and any other op gets the weight gathered.
/// A column-split layer's output is gathered too, unless it has been *paired* with the row-split
/// layer that follows; then whatever lies between them, such as attention's heads, is split as
/// well.
class TensorParallel {
 public:
  using Find = std::function<const Split*(const at::Tensor&)>;

  /// `find` gives the weight that a tensor is, or is the transpose of, if that is split over "tp".
  TensorParallel(DeviceMesh& device_mesh, Find find)
      : group_(device_mesh.along(Axis::tp)), find_(std::move(find)) {}

  /// Replaces the op's arguments, or with a result, does the op.
  std::optional<at::Tensor> run(std::string_view op, std::span<c10::IValue> arguments);

  /// The pairs that the ops between these two calls suggest are then used.
  void start_learning();
  void stop_learning();
  void forget_pairs();
  size_t paired_layers() const { return paired_.size(); }

 private:
  int64_t split_dim(const at::Tensor& weight) const;
  at::Tensor whole(const at::Tensor& tensor) const;
  at::Tensor linear(at::Tensor input, const at::Tensor& weight, const at::Tensor& bias);
  at::Tensor embedding(std::span<c10::IValue> arguments) const;

  ProcessGroup& group_;
  Find find_;
  std::unordered_set<const Split*> paired_;
  std::optional<std::unordered_set<const Split*>> learnt_;
  std::vector<std::pair<const Split*, int64_t>> unpaired_;  ///< With their outputs' widths.
};

/// Finds the tensor-parallel layers that can be paired, and keeps the pairs only if the loss and
/// the gradients are then the same. Code between two layers may mix their features, or count heads
/// in a way that a part of them breaks. It leaves no trace, and returns what to report.
std::string pair_layers(MeshMode& mode, const memory::TrainState& train_state,
                        c10::function_ref<at::Tensor()> loss_of_batch, double tolerance);

}  // namespace stoker::distributed
