#include "stoker/distributed/mesh_mode.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/marks.h"
#include "stoker/distributed/sequence_parallel.h"
#include "stoker/memory/graph.h"
#include "stoker/memory/saved_storages.h"

namespace stoker::distributed {
namespace {

/// The only key above autograd that torch leaves free to be a mode. A program that is not split
/// over ranks never has it on.
constexpr c10::DispatchKey kMode = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// For the process, since a GPU's backward pass has a thread of its own.
std::atomic<MeshMode*> active = nullptr;

void on_any_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inside(kMode);
  MeshMode* const mode = active;
  if (!mode || !mode->take(op.schema(), *stack)) op.callBoxed(stack);
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kMode, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&on_any_op>());
  });
}

/// Autograd's formulas read the parts of weights that they saved, and mean just those parts. A
/// forward pass that is run again within backward has gradients on, or calls layers.
bool is_of_a_derivative(std::string_view op) {
  return memory::running_backward() >= 0 && !c10::GradMode::is_enabled() && op != "aten::linear" &&
         op != "aten::embedding";
}

/// What autocast is about to turn a weight into. Cast here, the copy too can be dropped until
/// backward.
at::ScalarType type_in(std::string_view op, const at::Tensor& weight) {
  constexpr std::array<std::string_view, 7> kProducts{
      "aten::linear", "aten::matmul", "aten::mm",    "aten::addmm",
      "aten::conv1d", "aten::conv2d", "aten::conv3d"};
  if (weight.scalar_type() != at::kFloat || std::ranges::count(kProducts, op) == 0) {
    return weight.scalar_type();
  }
  return dispatch::autocast_type(weight.device().type()).value_or(at::kFloat);
}

}  // namespace

class MeshMode::Pass {
 public:
  explicit Pass(MeshMode& mode) : mode_(mode), saved_(packing(mode)) {
    active = &mode;
    if (mode.depth_++ == 0) mode.put_in_place();
    // One for all of a thread's passes, since they may end in any order.
    thread_local std::weak_ptr<c10::impl::IncludeDispatchKeyGuard> shared;
    routed_ = shared.lock();
    if (!routed_) shared = routed_ = std::make_shared<c10::impl::IncludeDispatchKeyGuard>(kMode);
  }

  ~Pass() {
    routed_.reset();
    const c10::impl::ExcludeDispatchKeyGuard unrouted(kMode);
    if (--mode_.depth_ > 0) return;
    mode_.sharded_.put_shards_back();
    active = nullptr;
  }

  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

 private:
  static memory::Pack packing(MeshMode& mode) {
    if (mode.device_mesh_.size(Axis::fsdp) == 1) return nullptr;
    return [&mode](const at::Tensor& tensor) {
      memory::Unpack gather = mode.sharded_.pack(tensor);
      return gather ? gather : memory::kept(tensor);
    };
  }

  MeshMode& mode_;
  memory::SavedTensors saved_;
  std::shared_ptr<c10::impl::IncludeDispatchKeyGuard> routed_;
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
  install();
}

MeshMode* MeshMode::current() {
  return c10::impl::tls_is_dispatch_key_included(kMode) ? active.load() : nullptr;
}

std::shared_ptr<void> MeshMode::enter() {
  TORCH_CHECK(!active || active == this,
              "two models that are split over ranks cannot be in one pass; give one of them a "
              "mesh that has only 'dp'");
  return std::make_shared<Pass>(*this);
}

void MeshMode::put_in_place() {
  parts_.clear();
  for (const Split& split : placement_.splits()) {
    if (split.spec.dim_of(Axis::tp) && !split.spec.dim_of(Axis::fsdp)) {
      parts_[split.weight.storage().unsafeGetStorageImpl()] = &split;
    }
  }
  sharded_.put_stand_ins();
}

std::shared_ptr<void> MeshMode::pause() {
  if (depth_ == 0) return nullptr;
  struct Pause {
    explicit Pause(MeshMode& mode) : mode(mode), depth(std::exchange(mode.depth_, 0)) {
      mode.sharded_.put_shards_back();
    }
    ~Pause() {
      mode.put_in_place();
      mode.depth_ = depth;
      active = &mode;
    }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

    c10::impl::ExcludeDispatchKeyGuard unrouted{kMode};
    MeshMode& mode;
    int depth;
  };
  return std::make_shared<Pause>(*this);
}

const Split* MeshMode::split_over_tp(const at::Tensor& tensor) const {
  if (!memory::is_ordinary(tensor)) return nullptr;
  const auto found = parts_.find(tensor.storage().unsafeGetStorageImpl());
  const Split* split = found == parts_.end() ? sharded_.gathered_as(tensor) : found->second;
  return split && split->spec.dim_of(Axis::tp) ? split : nullptr;
}

bool MeshMode::take(const c10::FunctionSchema& op, torch::jit::Stack& stack) {
  const std::span arguments = std::span(stack).last(op.arguments().size());
  const bool has_tp = device_mesh_.size(Axis::tp) > 1;
  bool reads_part = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Split* split = nullptr;
    dispatch::for_each_tensor(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
      if (!split) split = sharded_.stood_in_for(tensor);
      if (!split && has_tp) split = split_over_tp(tensor);
      if (!split && op.is_mutable()) split = sharded_.gathered_as(tensor);
    });
    if (!split) continue;
    const c10::AliasInfo* alias = op.arguments()[i].alias_info();
    TORCH_CHECK(!alias || !alias->isWrite(), op.name(), " would change '", split->names.front(),
                "' within the scope, where it is split over ranks; change it outside the scope");
    dispatch::replace_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const Split* sharded = sharded_.stood_in_for(tensor);
      if (!sharded) return tensor;
      return sharded_.gathered(*sharded, type_in(op.name(), tensor), tensor.requires_grad());
    });
    reads_part = has_tp && !is_of_a_derivative(op.name());
  }

  std::optional<at::Tensor> result;
  if (reads_part) result = tensor_parallel_.run(op.name(), arguments);
  if (device_mesh_.size(Axis::sp) > 1 && op.name() == "aten::scaled_dot_product_attention") {
    result = attend_across(arguments, sequence != Sequence::whole, device_mesh_.along(Axis::sp));
    if (sequence == Sequence::in_parts) sequence = Sequence::attended;
  }
  TORCH_CHECK_VALUE(
      sequence == Sequence::whole || (op.name() != "aten::_native_multi_head_attention" &&
                                      op.name() != "aten::_transformer_encoder_layer_fwd"),
      "torch's fast path for attention would see only this rank's part of the sequence; call "
      "torch.backends.mha.set_fastpath_enabled(False)");
  if (!result) return false;
  torch::jit::drop(stack, arguments.size());
  stack.emplace_back(std::move(*result));
  return true;
}

}  // namespace stoker::distributed
