#include <ATen/ThreadLocalState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

#include "stoker/core/random.h"
#include "stoker/dispatch/disguise.h"
#include "stoker/memory.h"
#include "stoker/memory/forward_hooks.h"
#include "stoker/memory/undo_log.h"
#include "stoker/ops/deferred.h"

namespace stoker {
namespace {

thread_local bool is_within_block = false;

/// A tensor, and a way to notice that it has since been changed in place.
struct Watched {
  explicit Watched(at::Tensor watched = {})
      : tensor(std::move(watched)), version(tensor.defined() ? tensor._version() : 0) {}

  void check(const char* role) const {
    TORCH_CHECK(tensor._version() == version, role, " of a recomputed block, of shape ",
                tensor.sizes(), ", was changed in place before backward; change a copy");
  }

  at::Tensor tensor;
  int64_t version;
};

at::Device device_of(const Model& module, const Tree& inputs) {
  for (const at::Tensor& input : inputs.tensors()) {
    if (!input.is_cpu()) return input.device();
  }
  const NamedTensors parameters = module.parameters();
  return parameters.empty() ? at::kCPU : parameters.front().second.device();
}

/// One call of a block: all that is needed to make it again.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(const Model& module, BlockFunction forward, const Tree& inputs)
      : forward_(std::move(forward)),
        inputs_(inputs.map(dispatch::undisguised)),
        generators_(global_generators(device_of(module, inputs_), std::make_shared<Host>())) {
    for (const auto& [name, buffer] : module.buffers()) undo_log_.keep(buffer);
    for (const at::Tensor& input : inputs_.tensors()) {
      dispatch::store_deferred(input);  // Or a reader could do so between the two passes.
      watched_inputs_.emplace_back(input);
    }
  }

  Tree run(const Tree& inputs) {
    const dispatch::SavedTensors dropped([&](const at::Tensor& tensor) -> dispatch::Unpack {
      shapes_.push_back(tensor.sizes().vec());
      return [call = shared_from_this(), index = shapes_.size() - 1] { return call->take(index); };
    });
    const memory::UndoLog::Watch effects(undo_log_);
    return call(inputs);
  }

 private:
  Tree call(const Tree& inputs) {
    const auto leave = c10::make_scope_exit(
        [outer = std::exchange(is_within_block, true)] { is_within_block = outer; });
    return forward_(inputs);
  }

  /// Hands the tensor over, so that it is freed as soon as backward has used it.
  at::Tensor take(size_t index) {
    const std::scoped_lock lock(mutex_);
    if (saved_.empty() || !saved_[index].tensor.defined()) run_again();
    saved_[index].check("a saved tensor");
    return std::move(saved_[index].tensor);
  }

  void run_again() {
    for (const Watched& input : watched_inputs_) input.check("an input");
    std::vector<Watched> saved;
    const auto replay = [&] {
      generators_.load(generators_then_);
      const at::ThreadLocalStateGuard as_then(thread_then_);
      const dispatch::SavedTensors collected([&](const at::Tensor& tensor) -> dispatch::Unpack {
        saved.emplace_back(tensor);
        return [tensor] { return tensor; };
      });
      undo_log_.replay([&] {
        call(inputs_.map(dispatch::disguised_again));
        for (const Watched& each : saved) each.check("a saved tensor");
      });
    };
    run_and_restore(generators_, replay);
    for (Watched& each : saved) each = Watched(each.tensor);  // A buffer's version was put back.
    const auto is_same = [](const Watched& again, const std::vector<int64_t>& shape) {
      return again.tensor.sizes() == shape;
    };
    TORCH_CHECK(std::ranges::equal(saved, shapes_, is_same), "a recomputed block saved ",
                shapes_.size(), " tensors, and then ", saved.size(),
                " or other shapes; it must do the same both times");
    saved_ = std::move(saved);
  }

  BlockFunction forward_;
  Tree inputs_;
  std::vector<Watched> watched_inputs_;
  Stateful generators_;
  State generators_then_ = generators_.save();
  memory::UndoLog undo_log_;
  at::ThreadLocalState thread_then_;
  std::vector<std::vector<int64_t>> shapes_;

  std::mutex mutex_;
  std::vector<Watched> saved_;
};

}  // namespace

Tree recomputed(const ModelRef& module, BlockFunction forward, const Tree& inputs) {
  // A block within another is recomputed with that one.
  if (!c10::GradMode::is_enabled() || is_within_block) return forward(inputs);
  return std::make_shared<Call>(*module, std::move(forward), inputs)->run(inputs);
}

Tree block(const ModelRef& module, BlockFunction forward, const Tree& inputs) {
  const memory::BlockCall call(inputs.tensors());
  return call.is_recomputed() ? recomputed(module, std::move(forward), inputs) : forward(inputs);
}

}  // namespace stoker
