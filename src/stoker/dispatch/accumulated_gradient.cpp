#include "stoker/dispatch/accumulated_gradient.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstddef>
#include <mutex>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/modes.h"

namespace stoker::dispatch {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::GraphTask;

/// torch hands out members of the running backward pass, but not the whole.
GraphTask* running_graph_task() {
  const auto* member = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!member) return nullptr;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const char* start = reinterpret_cast<const char*>(member) - offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return reinterpret_cast<GraphTask*>(const_cast<char*>(start));
}

/// The lock under which backward passes on several threads add to one `grad`.
struct NodeLock : torch::autograd::Node {
  static std::mutex& of(Node& node) { return node.*&NodeLock::mutex_; }
};

bool can_take_rows(const at::Tensor& sum) {
  return is_plain_float(sum) && !is_intercepted(sum) && sum.is_contiguous() &&
         !sum.requires_grad() && !sum.is_inference() && !has_tangent(sum);
}

/// A linear layer's gradient is a view, whose base nobody else holds.
bool is_sole_holder(const at::Tensor& tensor) {
  const bool is_view = tensor.is_view();
  return tensor.use_count() == 1 && (!is_view || tensor._base().use_count() == 1) &&
         tensor.storage().use_count() == (is_view ? 2U : 1U);
}

bool has_hooks(AccumulateGrad& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         !node.post_hooks().empty() || node.tensor_post_acc_grad_hooks();
}

}  // namespace

at::Tensor accumulating_leaf() {
  const GraphTask* task = running_graph_task();
  if (!task || !task->exec_info_.empty()) return {};  // As for `autograd.grad`.
  auto* next = torch::autograd::get_current_node()->next_edge(0).function.get();
  const auto* accumulator = dynamic_cast<AccumulateGrad*>(next);
  return accumulator ? accumulator->variable : at::Tensor();
}

std::optional<at::Tensor> add_to_accumulated_gradient(
    c10::function_ref<void(const at::Tensor&)> add) {
  GraphTask* task = running_graph_task();
  const auto node = torch::autograd::get_current_node();
  if (!task || !node->post_hooks().empty()) return std::nullopt;
  const torch::autograd::Edge& edge = node->next_edge(0);
  const auto add_in_place = [&](const at::Tensor& sum) {
    add(sum);
    sum.unsafeGetTensorImpl()->bump_version();
  };

  std::unique_lock lock(task->mutex_);
  if (const auto inputs = task->not_ready_.find(edge.function.get());
      inputs != task->not_ready_.end() && inputs->second.buffer[edge.input_nr].defined()) {
    at::Tensor& waiting = inputs->second.buffer[edge.input_nr];
    if (!can_take_rows(waiting) || !is_sole_holder(waiting)) return std::nullopt;
    at::Tensor sum = std::exchange(waiting, {});  // The engine puts the node's result in its place.
    lock.unlock();
    add_in_place(sum);
    return sum;
  }
  // With other uses still to come, the sum would be taken in another order than torch's.
  const auto uses_left = task->dependencies_.find(edge.function.get());
  if (uses_left == task->dependencies_.end() || uses_left->second != 1) return std::nullopt;
  lock.unlock();

  const at::Tensor leaf = accumulating_leaf();
  if (!leaf.defined() || !leaf.requires_grad()) return std::nullopt;
  auto& accumulator = static_cast<AccumulateGrad&>(*edge.function);
  const std::scoped_lock accumulating(NodeLock::of(accumulator));
  const at::Tensor& sum = leaf.grad();
  if (has_hooks(accumulator) || !can_take_rows(sum) ||
      !accumulator.input_metadata(0).is_same_shape(sum))
    return std::nullopt;
  add_in_place(sum);
  return at::Tensor();
}

}  // namespace stoker::dispatch
