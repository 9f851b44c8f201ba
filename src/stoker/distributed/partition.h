#pragma once

#include <optional>

#include "stoker/core/state.h"
#include "stoker/core/tensors.h"
#include "stoker/distributed/mesh.h"

namespace stoker::distributed {

/// For each dimension of a tensor, the axes that it is split over. Later ones are not split.
struct PartitionSpec {
  /// From text such as "tp,None" or "dp+fsdp".
  static PartitionSpec parse(std::string_view text);

  std::string text() const;
  Axes axes() const;

  /// The dimension that is split over this axis.
  std::optional<int64_t> dim_of(Axis axis) const;

  bool operator==(const PartitionSpec&) const = default;

  std::vector<Axes> dims;
};

/// A regular expression that is searched for in parameters' names, and their spec.
struct PartitionRule {
  /// From text such as "q_proj -> tp,None", which is how `partition_rules` holds them.
  static PartitionRule parse(const std::string& text);

  std::string pattern;
  PartitionSpec spec;
};

/// For a linear layer's weight, whose rows are its outputs.
inline constexpr const char* kColumnWise = "tp,None";
inline constexpr const char* kRowWise = "None,tp";

/// For Hugging Face's Llama, and the models that name their layers as it does.
std::vector<std::string> llama_rules();

/// The spec of the first rule that matches each name. A bias takes its weight's first dimension.
/// Throws c10::ValueError for a bad expression, or a spec that has too many dimensions.
std::vector<std::optional<PartitionSpec>> match_partition_rules(
    std::span<const PartitionRule> rules, const NamedTensors& tensors);

/// Splits the first dimension that is long enough over "fsdp", unless the tensor is small. It
/// depends on nothing but its arguments, so every process gets the same.
PartitionSpec auto_partition_spec(at::IntArrayRef sizes, const Mesh& mesh);

/// Part `index` of `count`, as its start and length. Parts differ in length by 1 at most.
inline std::pair<int64_t, int64_t> part_of(int64_t length, int64_t count, int64_t index) {
  const int64_t start = length * index / count;
  return {start, length * (index + 1) / count - start};
}

/// Where one rank's shard lies in the whole tensor.
struct Box {
  /// Throws c10::ValueError, naming the tensor, if the spec cannot divide it. Only the axes that
  /// split data may divide it unevenly.
  static Box of(const std::string& name, at::IntArrayRef whole, const PartitionSpec& spec,
                const Mesh& mesh, int64_t rank);

  /// A view.
  at::Tensor within(const at::Tensor& whole) const;

  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;
};

}  // namespace stoker::distributed
