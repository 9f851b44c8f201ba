#pragma once

// Autograd's graph, and the backward pass that is running.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>
#include <vector>

namespace torch::autograd {
struct Node;
}

namespace stoker::dispatch {

/// While it lives, it is told as each of the leaves gets a gradient. Users' own hooks are not
/// disturbed.
class GradientHooks {
 public:
  /// Gets the leaf's number. Returning false drops the gradient, and `after` is then not called.
  using Before = std::function<bool(size_t)>;
  using After = std::function<void(size_t)>;

  /// Passes over any tensor that needs no gradient.
  GradientHooks(std::span<const at::Tensor> leaves, Before before, After after);
  ~GradientHooks();
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;

 private:
  std::vector<std::function<void()>> removals_;
};

/// While it lives, the leaves have neither their gradients nor their hooks.
class GradientsAside {
 public:
  explicit GradientsAside(std::span<const at::Tensor> leaves);
  ~GradientsAside();
  GradientsAside(const GradientsAside&) = delete;
  GradientsAside& operator=(const GradientsAside&) = delete;

 private:
  struct Kept;
  std::vector<Kept> kept_;
};

/// The leaves that a backward pass from `root` would give a gradient.
std::vector<at::Tensor> leaves_of(const at::Tensor& root);

/// The number that this thread's next node will have.
uint64_t next_node();

/// This thread, as its nodes name it.
uint64_t autograd_thread_id();

/// Frees what the nodes from `first_node` on have saved. After a backward pass that failed, the
/// engine's queue would hold on to it.
void release_graph(const at::Tensor& root, uint64_t first_node);

/// Stops a backward pass from `root` from reaching, and using up, a graph from before `first_node`.
void cut_off_older(const at::Tensor& root, uint64_t first_node);

/// Takes every hook off the nodes from `first_node` on, but for those of leaves.
void remove_hooks(const at::Tensor& root, uint64_t first_node);

/// Has `call` run just before the node that made `tensor`.
void before_backward_of(const at::Tensor& tensor, std::function<void()> call);

/// Has the nodes that made single numbers pass zeros back. A loss that is a mean over nothing would
/// pass NaN.
void zero_gradients_of_numbers(const at::Tensor& root);

/// Calls `finish` if the running backward pass ends well, and keeps it until that is gone.
void at_end_of_backward(std::function<void()> finish);

/// The running backward pass's number, or -1.
int running_backward();

/// Whether a backward pass is running with gradients off, so not a block that it recomputes.
bool is_in_derivative();

/// These two are for a running backward pass: its `retain_graph`, and whether a hook or
/// `autograd.grad` would see the gradient of the node's result.
bool backward_keeps_graph();
bool is_gradient_observed_at(torch::autograd::Node& node);

/// The copy of an offloaded or sharded weight that an op is given is no leaf, and is known by this.
void name_as_weight_copy(const at::Tensor& copy);
bool is_weight_copy(const at::TensorBase& tensor);

/// For a backward node whose gradient is mostly zeros: adds it to the sum that autograd would add
/// it to, which spares the zeros and a dense addition. That sum waits in the engine if the input
/// has other uses, or else is a leaf's `grad`. Only a contiguous fp32 sum is taken, and only where
/// no hook or other holder could tell.
///
/// `add(sum)` must add the running node's gradient for its first input. Returns what the node is
/// then to give for that input, which may be undefined, or nothing if there is no such sum.
std::optional<at::Tensor> add_to_accumulated_gradient(
    c10::function_ref<void(const at::Tensor&)> add);

/// The leaf in whose `grad` the running node's gradient for its first input will end up, if any.
at::Tensor accumulating_leaf();

}  // namespace stoker::dispatch
