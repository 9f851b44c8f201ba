#include "stoker/distributed/mesh_mode.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/graph.h"
#include "stoker/distributed/comm/collectives.h"
#include "stoker/memory/saved_storages.h"

namespace stoker::distributed {
namespace {

/// For the process, since a GPU's backward pass has a thread of its own.
std::atomic<MeshMode*> active = nullptr;

void on_any_op(const dispatch::BoxedOp& op) {
  MeshMode* const mode = active;
  if (!mode || !mode->take(op)) op.run();
}

/// Autograd's formulas read the shards of weights that they saved, and mean just those shards. A
/// forward pass that is run again within backward has gradients on, or calls layers.
bool is_of_a_derivative(std::string_view op) {
  return dispatch::is_in_derivative() && op != "aten::linear" && op != "aten::embedding";
}

/// What autocast is about to turn a weight into. Cast here, the copy too can be dropped until
/// backward.
at::ScalarType type_in(std::string_view op, const at::Tensor& weight) {
  constexpr std::array<std::string_view, 7> kAutocastOps{
      "aten::linear", "aten::matmul", "aten::mm",    "aten::addmm",
      "aten::conv1d", "aten::conv2d", "aten::conv3d"};
  if (weight.scalar_type() != at::kFloat || std::ranges::count(kAutocastOps, op) == 0) {
    return weight.scalar_type();
  }
  return dispatch::autocast_type(weight.device().type()).value_or(at::kFloat);
}

/// `scaled_dot_product_attention` of this rank's queries. With `is_sharded`, the arguments hold its
/// shard of the sequence and so does the result; else both hold all of it.
at::Tensor attend_across(std::span<const c10::IValue> arguments, bool is_sharded,
                         ProcessGroup& group) {
  at::Tensor queries = arguments[0].toTensor();
  at::Tensor keys = arguments[1].toTensor();
  at::Tensor values = arguments[2].toTensor();
  at::Tensor mask = arguments[3].isTensor() ? arguments[3].toTensor() : at::Tensor();
  const bool is_causal = arguments[5].toBool();
  const auto attend = [&](bool from_the_start) {
    return at::scaled_dot_product_attention(
        queries, keys, values, mask.defined() ? std::optional(mask) : std::nullopt,
        arguments[4].toDouble(), from_the_start, arguments[6].toOptional<double>(),
        arguments[7].toBool());
  };
  if (!is_sharded && queries.size(-2) % group.size() != 0) return attend(is_causal);

  const int64_t length = queries.size(-2) / (is_sharded ? 1 : group.size());
  const int64_t first = length * group.rank();
  if (is_sharded) {
    if (mask.defined() && mask.size(-1) == keys.size(-2)) {
      TORCH_CHECK_VALUE(mask.dim() < 2 || mask.size(-2) == 1, "a mask of shape ", mask.sizes(),
                        " covers only this rank's part of the sequence; pass is_causal=True, a "
                        "mask of the keys alone, or one with a column for every key");
      mask = all_gather_sequence(mask, -1, group);
    }
    keys = all_gather_sequence(keys, -2, group);
    values = all_gather_sequence(values, -2, group);
  } else {
    queries = queries.narrow(-2, first, length);
  }
  if (mask.defined() && mask.dim() > 1 && mask.size(-2) > length) {
    mask = mask.narrow(-2, first, length);
  }
  if (is_causal) {
    const int64_t seen = std::min(first + length, keys.size(-2));
    keys = keys.narrow(-2, 0, seen);
    values = values.narrow(-2, 0, seen);
    const at::Tensor visible =
        at::ones({length, seen}, keys.options().dtype(at::kBool)).tril(first);
    if (mask.defined() && mask.size(-1) > seen) mask = mask.narrow(-1, 0, seen);
    mask = !mask.defined()                   ? visible
           : mask.scalar_type() == at::kBool ? mask.logical_and(visible)
                                             : mask.where(visible, -INFINITY);
  }
  const at::Tensor output = attend(false);
  return is_sharded ? output : all_gather_sequence(output, -2, group);
}

}  // namespace

class MeshMode::Scope {
 public:
  explicit Scope(MeshMode& mode) : mode_(mode), saved_(packing(mode)) {
    active = &mode;
    if (mode.depth_++ == 0) mode.put_in_place();
    routed_.emplace();
  }

  ~Scope() {
    routed_.reset();
    const dispatch::NoOpModeGuard unrouted;
    if (--mode_.depth_ > 0) return;
    mode_.sharded_.put_shards_back();
    active = nullptr;
  }

  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  static dispatch::Pack packing(MeshMode& mode) {
    if (mode.device_mesh_.size(Axis::fsdp) == 1) return nullptr;
    return [&mode](const at::Tensor& tensor) {
      dispatch::Unpack gather = mode.sharded_.pack(tensor);
      return gather ? gather : memory::kept(tensor);
    };
  }

  MeshMode& mode_;
  dispatch::SavedTensors saved_;
  std::optional<dispatch::OpModeGuard> routed_;
};

MeshMode::MeshMode(DeviceMesh& device_mesh, const Placement& placement,
                   ShardedWeights::Request request)
    : device_mesh_(device_mesh),
      placement_(placement),
      sharded_(device_mesh, placement, std::move(request)),
      tensor_parallel_(device_mesh,
                       [this](const at::Tensor& tensor) { return split_over_tp(tensor); }) {
  device_mesh.along(Axis::ep);
  device_mesh.along(Axis::sp);
  dispatch::OpModeGuard::install(&on_any_op);
}

MeshMode* MeshMode::current() {
  return dispatch::OpModeGuard::is_active() ? active.load() : nullptr;
}

std::shared_ptr<MeshMode::Scope> MeshMode::enter() {
  TORCH_CHECK(!active || active == this,
              "two models that are split over ranks cannot be in one pass; give one of them a "
              "mesh that has only 'dp'");
  return std::make_shared<Scope>(*this);
}

void MeshMode::put_in_place() {
  tp_shards_.clear();
  for (const Split& split : placement_.splits()) {
    if (split.spec.dim_of(Axis::tp) && !split.spec.dim_of(Axis::fsdp)) {
      tp_shards_[split.weight.storage().unsafeGetStorageImpl()] = &split;
    }
  }
  sharded_.put_placeholders();
}

class MeshMode::Pause {
 public:
  explicit Pause(MeshMode& mode) : mode_(mode), depth_(std::exchange(mode.depth_, 0)) {
    mode.sharded_.put_shards_back();
  }
  ~Pause() {
    mode_.put_in_place();
    mode_.depth_ = depth_;
    active = &mode_;
  }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;

 private:
  dispatch::NoOpModeGuard unrouted_;
  MeshMode& mode_;
  int depth_;
};

std::shared_ptr<MeshMode::Pause> MeshMode::pause() {
  return depth_ == 0 ? nullptr : std::make_shared<Pause>(*this);
}

const Split* MeshMode::split_over_tp(const at::Tensor& tensor) const {
  if (!memory::is_ordinary(tensor)) return nullptr;
  const auto found = tp_shards_.find(tensor.storage().unsafeGetStorageImpl());
  const Split* split = found == tp_shards_.end() ? sharded_.gathered_as(tensor) : found->second;
  return split && split->spec.dim_of(Axis::tp) ? split : nullptr;
}

bool MeshMode::take(const dispatch::BoxedOp& call) {
  const c10::FunctionSchema& op = call.schema();
  const std::span arguments = call.arguments();
  const bool has_tp = device_mesh_.size(Axis::tp) > 1;
  bool reads_shard = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Split* split = nullptr;
    dispatch::for_each_tensor(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
      if (!split) split = sharded_.behind_placeholder(tensor);
      if (!split && has_tp) split = split_over_tp(tensor);
      if (!split && op.is_mutable()) split = sharded_.gathered_as(tensor);
    });
    if (!split) continue;
    const c10::AliasInfo* alias = op.arguments()[i].alias_info();
    TORCH_CHECK(!alias || !alias->isWrite(), op.name(), " would change '", split->names.front(),
                "' within the scope, where it is split over ranks; change it outside the scope");
    dispatch::replace_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const Split* sharded = sharded_.behind_placeholder(tensor);
      if (!sharded) return tensor;
      return sharded_.gathered(*sharded, type_in(op.name(), tensor), tensor.requires_grad());
    });
    reads_shard = has_tp && !is_of_a_derivative(op.name());
  }

  std::optional<at::Tensor> result;
  if (reads_shard) result = tensor_parallel_.run(op.name(), arguments);
  if (device_mesh_.size(Axis::sp) > 1 && op.name() == "aten::scaled_dot_product_attention") {
    result = attend_across(arguments, sequence != Sequence::whole, device_mesh_.along(Axis::sp));
    if (sequence == Sequence::sharded) sequence = Sequence::attended;
  }
  TORCH_CHECK_VALUE(
      sequence == Sequence::whole || (op.name() != "aten::_native_multi_head_attention" &&
                                      op.name() != "aten::_transformer_encoder_layer_fwd"),
      "torch's fast path for attention would see only this rank's part of the sequence; call "
      "torch.backends.mha.set_fastpath_enabled(False)");
  return result && call.set_results(std::move(*result));
}

Tree shard_sequence(const Tree& tree, int64_t dim) {
  MeshMode* const mode = MeshMode::current();
  if (!mode || mode->device_mesh().size(Axis::sp) == 1) return tree;
  const ProcessGroup& group = mode->device_mesh().along(Axis::sp);
  if (mode->sequence == MeshMode::Sequence::whole) mode->sequence = MeshMode::Sequence::sharded;
  return tree.map([&](const at::Tensor& tensor) {
    if (dim >= tensor.dim() || dim < -tensor.dim()) return tensor;
    TORCH_CHECK_VALUE(tensor.size(dim) % group.size() == 0, "a sequence of ", tensor.size(dim),
                      " does not split evenly over the ", group.size(),
                      " ranks of 'sp'; pad it to a multiple of that");
    return tensor.chunk(group.size(), dim)[group.rank()].contiguous();
  });
}

}  // namespace stoker::distributed
