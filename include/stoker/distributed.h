#pragma once

// Training on many ranks: the mesh, how tensors are sharded over it, and the job's process groups.
// See docs/distributed.md.

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <chrono>
#include <span>

#include "stoker/core/state.h"
#include "stoker/core/tree.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace stoker::distributed {

/// Data parallel, fully sharded, and expert, tensor and sequence parallel.
enum class Axis : uint8_t { dp, fsdp, ep, tp, sp };
using Axes = std::vector<Axis>;

/// Ranks laid out along axes, the last of which varies fastest.
class Mesh {
 public:
  /// One size may be -1, and takes the remaining ranks. Axes that are left out have size 1. Throws
  /// c10::ValueError unless the sizes come to `ranks`.
  Mesh(std::span<const int64_t> sizes, std::span<const std::string> names, int64_t ranks);

  /// From text such as "dp:2,tp:2".
  static Mesh parse(const std::string& text, int64_t ranks);

  int64_t ranks() const;
  int64_t size(Axis axis) const;
  int64_t size(const Axes& axes) const;

  /// A rank's place along the axes, the last of which varies fastest.
  int64_t index(const Axes& axes, int64_t rank) const;

  /// The ranks that differ from this one only along the axes, in the order of `index`.
  std::vector<int64_t> peers(const Axes& axes, int64_t rank) const;

  /// What `parse` reads, without the axes of size 1.
  std::string text() const;

  const std::vector<std::pair<Axis, int64_t>>& axes() const { return axes_; }

 private:
  std::vector<std::pair<Axis, int64_t>> axes_;
};

/// Over all of this job's ranks.
Mesh create_mesh(const std::vector<int64_t>& axis_dims = {1, -1, 1, 1, 1},
                 const std::vector<std::string>& axis_names = {"dp", "fsdp", "ep", "tp", "sp"});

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

/// A spec that keeps a tensor whole on every axis.
inline constexpr const char* kReplicated = "None";

// The axes that a dimension of each meaning is usually split over, as a PartitionSpec's text.
inline constexpr const char* kBatch = "dp+fsdp+ep";
inline constexpr const char* kLength = "sp";
inline constexpr const char* kEmbed = "fsdp";
inline constexpr const char* kHead = "tp";
inline constexpr const char* kKvHead = "tp";
inline constexpr const char* kMlp = "tp";
inline constexpr const char* kVocab = "tp";
inline constexpr const char* kExpert = "ep";

/// For Hugging Face's Llama, and the models that name their layers as it does.
std::vector<std::string> llama_rules();

/// The spec of the first rule that matches each name. A bias takes its weight's first dimension.
/// Throws c10::ValueError for a bad expression, or a spec that has too many dimensions.
std::vector<std::optional<PartitionSpec>> match_partition_rules(
    std::span<const PartitionRule> rules, const NamedTensors& tensors);

/// Splits the first dimension that is long enough over "fsdp", unless the tensor is small. It
/// depends on nothing but its arguments, so every process gets the same.
PartitionSpec auto_partition_spec(at::IntArrayRef sizes, const Mesh& mesh);

/// This rank's shard of each tensor, as a copy. `specs` has one for each, or one for all.
Tree shard(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh);

/// The reverse: the whole of each tensor, on every rank. Every rank must call it.
Tree gather(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh);

/// In a forward function, this rank's shard along `dim` of each tensor that has that dimension.
/// From here on in the pass, attention takes its inputs to be such shards, and attends over the
/// whole sequence. Without "sp" in the mesh, it is the tree itself.
Tree shard_sequence(const Tree& tree, int64_t dim = 1);

struct Mixed {
  at::Tensor output;
  /// The Switch Transformer's, over this rank's tokens: 1 when the experts are used evenly.
  at::Tensor balance_loss;
};

/// A top-k mixture of feed-forward experts, which a mesh with "ep" spreads over its ranks.
class MixtureOfExpertsImpl : public torch::nn::Module {
 public:
  MixtureOfExpertsImpl(int64_t d_model, int64_t d_hidden, int64_t num_experts, int64_t top_k = 2);

  at::Tensor forward(const at::Tensor& input) { return mix(input).output; }

  /// With the loss that keeps the experts evenly used.
  Mixed mix(const at::Tensor& input) const;

  at::Tensor router;
  at::Tensor experts_up;
  at::Tensor experts_down;

 private:
  int64_t top_k_;
};

TORCH_MODULE(MixtureOfExperts);

using Timeout = std::chrono::milliseconds;

/// Makes one of c10d's back ends for a group, such as a ProcessGroupNCCL.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, Timeout timeout)>;

/// Has later Accelerators rendezvous through this store, as a program's own process group does, and
/// not as the launcher's variables say.
void use_store(c10::intrusive_ptr<c10d::Store> store, int rank, int size);
void forget_store();

/// Has groups on this kind of device use `make`. By default, CUDA has NCCL and any other Gloo.
void use_backend(c10::DeviceType type, MakeBackend make);

/// Neither connects. Outside a job, 0 and 1.
int64_t rank();
int64_t world_size();

}  // namespace stoker::distributed
