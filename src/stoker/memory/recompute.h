#pragma once

// Recomputation: a block keeps only its inputs, and runs again when backward needs the rest.

#include <functional>
#include <span>

#include "stoker/core/model.h"
#include "stoker/core/tree.h"

namespace stoker {

/// It is kept until backward, so it must own what it captures, or refer only to the model.
using BlockFunction = std::function<Tree(const Tree& inputs)>;

/// Runs `forward(inputs)`, to be recomputed. The gradients are exactly those of a plain call: the
/// second run has the first's random numbers and autocast, finds `module`'s buffers and whatever
/// else it writes to as the first did, and leaves no trace in them.
Tree recomputed(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// Marks a block of a model. It is recomputed under `gradient_checkpointing`, or where the plan
/// for a `memory_budget` says so, and else just run.
Tree block(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// The same for `layer->forward(tensors...)`, where `layer` is a module holder or a shared pointer.
///
///     for (const auto& layer : layers) x = stoker::block(layer, x, mask);
template <class Layer>
at::Tensor block(const Layer& layer, const std::same_as<at::Tensor> auto&... tensors) {
  const auto forward = [layer = layer](const Tree& inputs) mutable -> Tree {
    return [&]<int... Index>(std::integer_sequence<int, Index...>) {
      return layer->forward(*inputs[Index].as<at::Tensor>()...);
    }(std::make_integer_sequence<int, sizeof...(tensors)>());
  };
  return block(ModelRef(layer), forward, Tree::List{Tree(tensors)...}).tensor();
}

namespace memory {

class ForwardHooks;

/// Lasts as long as one call of a block.
class BlockCall {
 public:
  explicit BlockCall(std::span<const at::Tensor> inputs);
  ~BlockCall();
  BlockCall(const BlockCall&) = delete;
  BlockCall& operator=(const BlockCall&) = delete;

  /// If not, there is no need to make one.
  static bool is_wanted();

  bool is_recomputed() const { return is_recomputed_; }

 private:
  bool is_recomputed_ = false;
  ForwardHooks* passage_ = nullptr;
};

}  // namespace memory
}  // namespace stoker
