#pragma once

#include <unordered_map>

#include "stoker/core/model.h"
#include "stoker/distributed/partition.h"

namespace stoker::distributed {

/// A weight that is split over ranks.
struct Split {
  std::vector<std::string> names;  ///< More than one if it is tied.
  at::Tensor weight;               ///< The model's own object, which holds this rank's shard.
  std::vector<int64_t> whole;
  PartitionSpec spec;  ///< Without the axes of size 1.
  Box box;
  bool is_first_copy;  ///< Among the ranks that have the same shard.
};

/// Which of a model's weights are split, and how.
class Placement {
 public:
  /// Changes nothing. Throws c10::ValueError for a rule that does not fit the model, or an axis
  /// that the rules leave without work.
  Placement(const Model& model, const Mesh& mesh, std::span<const PartitionRule> rules,
            int64_t rank);

  const std::vector<Split>& splits() const { return splits_; }

  /// Null for a weight that is whole on every rank.
  const Split* find(const at::Tensor& weight) const;
  const Split* find(const std::string& name) const;

  /// Makes each weight its shard, for good.
  void split_weights() const;

  /// Does the same for the tensors, among these, that have a split weight's name and whole shape.
  void split_alike(const NamedTensors& tensors) const;

 private:
  std::vector<Split> splits_;
  std::unordered_map<const c10::TensorImpl*, size_t> by_weight_;
  std::unordered_map<std::string, size_t> by_name_;
};

/// Throws c10::ValueError if an earlier Accelerator has split any of its weights.
void check_is_whole(const Model& model);

}  // namespace stoker::distributed
