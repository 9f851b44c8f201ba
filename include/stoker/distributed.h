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

/// Several axes of a mesh, in order.
using Axes = std::vector<Axis>;

/// A device mesh: ranks laid out along axes, the last of which varies fastest.
class Mesh {
 public:
  /// One size may be -1, and takes the remaining ranks. Axes that are left out have size 1. Throws
  /// c10::ValueError unless the sizes come to `ranks`.
  Mesh(std::span<const int64_t> sizes, std::span<const std::string> names, int64_t ranks);

  /// Reads text such as "dp:2,tp:2".
  static Mesh parse(const std::string& text, int64_t ranks);

  /// The number of ranks.
  int64_t ranks() const;

  /// The number of ranks along one axis.
  int64_t size(Axis axis) const;

  /// The product of the axes' sizes.
  int64_t size(const Axes& axes) const;

  /// A rank's place along the axes, the last of which varies fastest.
  int64_t index(const Axes& axes, int64_t rank) const;

  /// The ranks that differ from this one only along the axes, in the order of `index`.
  std::vector<int64_t> peers(const Axes& axes, int64_t rank) const;

  /// What `parse` reads, without the axes of size 1.
  std::string text() const;

  /// Each axis with its size, in order.
  const std::vector<std::pair<Axis, int64_t>>& axes() const { return axes_; }

 private:
  std::vector<std::pair<Axis, int64_t>> axes_;
};

/// Lays out all of this job's ranks. One size may be -1, and takes the remaining ranks.
Mesh create_mesh(const std::vector<int64_t>& axis_dims = {1, -1, 1, 1, 1},
                 const std::vector<std::string>& axis_names = {"dp", "fsdp", "ep", "tp", "sp"});

/// For each dimension of a tensor, the axes that it is split over. Later ones are not split.
struct PartitionSpec {
  /// Reads text such as "tp,None" or "dp+fsdp".
  static PartitionSpec parse(std::string_view text);

  /// What `parse` reads.
  std::string text() const;

  /// The axes that any dimension is split over.
  Axes axes() const;

  /// The dimension that is split over this axis.
  std::optional<int64_t> dim_of(Axis axis) const;

  /// Whether each dimension has the same axes.
  bool operator==(const PartitionSpec&) const = default;

  std::vector<Axes> dims;  ///< The axes of each dimension.
};

/// A regular expression that is searched for in parameters' names, and their spec.
struct PartitionRule {
  /// Reads text such as "q_proj -> tp,None", which is how `partition_rules` holds them.
  static PartitionRule parse(const std::string& text);

  std::string pattern;  ///< In ECMAScript's syntax.
  PartitionSpec spec;   ///< How the parameters that match are split.
};

/// The spec of a column-parallel linear layer, which splits the outputs: the weight's rows.
inline constexpr const char* kColumnWise = "tp,None";
/// The spec of a row-parallel linear layer, which splits the inputs: the weight's columns.
inline constexpr const char* kRowWise = "None,tp";

/// A spec that keeps a tensor whole on every axis.
inline constexpr const char* kReplicated = "None";

// The axes that a dimension of each meaning is usually split over, as a PartitionSpec's text.
inline constexpr const char* kBatch = "dp+fsdp+ep";  ///< For the samples.
inline constexpr const char* kLength = "sp";         ///< For the sequence.
inline constexpr const char* kEmbed = "fsdp";        ///< For the model's width.
inline constexpr const char* kHead = "tp";           ///< For attention heads.
inline constexpr const char* kKvHead = "tp";         ///< For key and value heads.
inline constexpr const char* kMlp = "tp";            ///< For an MLP's hidden width.
inline constexpr const char* kVocab = "tp";          ///< For the vocabulary.
inline constexpr const char* kExpert = "ep";         ///< For the experts.

/// Tensor-parallel rules for Hugging Face's Llama, and models that name their layers as it does.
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

/// The reverse of `shard`: all-gathers each tensor, onto every rank. Every rank must call it.
Tree gather(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh);

/// In a forward function, this rank's shard along `dim` of each tensor that has that dimension.
/// From here on in the pass, attention takes its inputs to be such shards, and attends over the
/// whole sequence. Without "sp" in the mesh, it is the tree itself.
Tree shard_sequence(const Tree& tree, int64_t dim = 1);

/// What `MixtureOfExpertsImpl::mix` returns.
struct Mixed {
  at::Tensor output;  ///< In the shape of the input.
  /// The Switch Transformer's load-balancing loss over this rank's tokens. It is 1 when the experts
  /// are used evenly.
  at::Tensor balance_loss;
};

/// A top-k mixture of feed-forward experts, which a mesh with "ep" spreads over its ranks.
/// `MixtureOfExperts` is its module holder.
class MixtureOfExpertsImpl : public torch::nn::Module {
 public:
  /// Each expert is a GELU layer of `d_hidden` units, and each token goes to `top_k` of them.
  MixtureOfExpertsImpl(int64_t d_model, int64_t d_hidden, int64_t num_experts, int64_t top_k = 2);

  /// The output alone, for an input whose last size is `d_model`.
  at::Tensor forward(const at::Tensor& input) { return mix(input).output; }

  /// The output, and the loss that keeps the experts evenly used.
  Mixed mix(const at::Tensor& input) const;

  at::Tensor router;        ///< The weights that score the experts.
  at::Tensor experts_up;    ///< Each expert's first layer.
  at::Tensor experts_down;  ///< Each expert's second layer.

 private:
  int64_t top_k_;
};

TORCH_MODULE(MixtureOfExperts);

/// How long a collective may wait.
using Timeout = std::chrono::milliseconds;

/// Makes one of c10d's back ends for a group, such as a ProcessGroupNCCL.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, Timeout timeout)>;

/// Has later Accelerators rendezvous through this store, as a program's own process group does, and
/// not as the launcher's variables say.
void use_store(c10::intrusive_ptr<c10d::Store> store, int rank, int size);

/// Undoes `use_store`.
void forget_store();

/// Has groups on this kind of device use `make`. By default, CUDA has NCCL and any other Gloo.
void use_backend(c10::DeviceType type, MakeBackend make);

/// This process's rank, or 0 outside a job. It makes no connection.
int64_t rank();

/// The number of ranks, or 1 outside a job. It makes no connection.
int64_t world_size();

}  // namespace stoker::distributed
