#include "stoker/dispatch/graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstddef>
#include <mutex>
#include <unordered_set>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/modes.h"

namespace stoker::dispatch {
namespace {

namespace autograd = torch::autograd;
using autograd::AccumulateGrad;
using autograd::GraphTask;
using autograd::variable_list;

constexpr const char* kWeightCopyName = "weight copy";

struct Listener {
  GradientHooks::Before before;
  GradientHooks::After after;
};

struct PostHook final : autograd::FunctionPostHook {
  PostHook(std::shared_ptr<const Listener> listener, size_t leaf)
      : listener(std::move(listener)), leaf(leaf) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (std::exchange(is_expected, false)) listener->after(leaf);
    return outputs;
  }

  std::shared_ptr<const Listener> listener;
  size_t leaf;
  bool is_expected = false;
};

struct PreHook final : autograd::FunctionPreHook {
  explicit PreHook(PostHook& post) : post(&post) {}

  variable_list operator()(const variable_list& gradients) override {
    post->is_expected = gradients[0].defined() && post->listener->before(post->leaf);
    return post->is_expected ? gradients : variable_list(1);
  }

  PostHook* post;
};

void for_each_node(const at::Tensor& root, c10::function_ref<void(autograd::Node&)> visit) {
  if (!root.defined() || !root.requires_grad()) return;
  const autograd::Edge first = autograd::impl::gradient_edge(root);
  std::vector<autograd::Node*> open{first.function.get()};
  std::unordered_set<const autograd::Node*> seen{open.front()};
  while (!open.empty()) {
    autograd::Node& node = *open.back();
    open.pop_back();
    visit(node);
    for (const autograd::Edge& edge : node.next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  }
}

/// torch hands out members of the running backward pass, but not the whole.
GraphTask* running_graph_task() {
  const auto* member = autograd::get_current_graph_task_nodes_in_graph();
  if (!member) return nullptr;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const char* start = reinterpret_cast<const char*>(member) - offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return reinterpret_cast<GraphTask*>(const_cast<char*>(start));
}

/// The lock under which backward passes on several threads add to one `grad`.
struct NodeLock : autograd::Node {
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

GradientHooks::GradientHooks(std::span<const at::Tensor> leaves, Before before, After after) {
  const auto listener = std::make_shared<Listener>(Listener{std::move(before), std::move(after)});
  std::unordered_set<const autograd::Node*> seen;
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (!leaves[leaf].requires_grad() || !leaves[leaf].is_leaf()) continue;
    const auto node = autograd::impl::grad_accumulator(leaves[leaf]);
    if (!seen.insert(node.get()).second) continue;
    auto post = std::make_unique<PostHook>(listener, leaf);
    auto pre = std::make_unique<PreHook>(*post);
    const autograd::FunctionPreHook* const first = pre.get();
    node->add_pre_hook(std::move(pre));
    removals_.emplace_back([node, first, key = node->add_post_hook(std::move(post))] {
      std::erase_if(node->pre_hooks(), [&](const auto& hook) { return hook.get() == first; });
      node->del_post_hook(key);
    });
  }
}

GradientHooks::~GradientHooks() {
  for (const auto& remove : removals_) remove();
}

struct GradientsAside::Kept {
  at::Tensor leaf;
  at::Tensor gradient;
  std::vector<std::unique_ptr<autograd::FunctionPreHook>> hooks;
  std::unique_ptr<autograd::PostAccumulateGradHook> later_hooks;
};

GradientsAside::GradientsAside(std::span<const at::Tensor> leaves) {
  for (const at::Tensor& leaf : leaves) {
    if (!leaf.requires_grad() || !leaf.is_leaf()) continue;
    kept_.push_back({leaf, std::exchange(leaf.mutable_grad(), {}),
                     std::exchange(autograd::impl::hooks(leaf), {}),
                     std::move(autograd::impl::post_acc_grad_hooks(leaf))});
  }
}

GradientsAside::~GradientsAside() {
  // Backwards, for a leaf that was given twice.
  for (; !kept_.empty(); kept_.pop_back()) {
    Kept& kept = kept_.back();
    kept.leaf.mutable_grad() = std::move(kept.gradient);
    autograd::impl::hooks(kept.leaf) = std::move(kept.hooks);
    autograd::impl::post_acc_grad_hooks(kept.leaf) = std::move(kept.later_hooks);
  }
}

std::vector<at::Tensor> leaves_of(const at::Tensor& root) {
  std::vector<at::Tensor> leaves;
  for_each_node(root, [&](autograd::Node& node) {
    if (auto* leaf = dynamic_cast<AccumulateGrad*>(&node)) leaves.push_back(leaf->variable);
  });
  return leaves;
}

uint64_t next_node() { return at::sequence_number::peek(); }
uint64_t autograd_thread_id() { return at::RecordFunction::currentThreadId(); }

void release_graph(const at::Tensor& root, uint64_t first_node) {
  for_each_node(root, [&](autograd::Node& node) {
    if (node.sequence_nr() >= first_node) node.release_variables();
  });
}

void cut_off_older(const at::Tensor& root, uint64_t first_node) {
  for_each_node(root, [&](autograd::Node& node) {
    if (node.sequence_nr() < first_node) return;
    for (autograd::Edge& edge : node.next_edges()) {
      if (edge.function && edge.function->sequence_nr() < first_node) edge = {};
    }
  });
}

void remove_hooks(const at::Tensor& root, uint64_t first_node) {
  for_each_node(root, [&](autograd::Node& node) {
    if (node.sequence_nr() < first_node || dynamic_cast<AccumulateGrad*>(&node)) return;
    node.tensor_pre_hooks().clear();
    node.pre_hooks().clear();
    node.post_hooks().clear();
  });
}

void before_backward_of(const at::Tensor& tensor, std::function<void()> call) {
  struct Hook final : autograd::FunctionPreHook {
    explicit Hook(std::function<void()> call) : call(std::move(call)) {}

    variable_list operator()(const variable_list& gradients) override {
      call();
      return gradients;
    }

    std::function<void()> call;
  };
  tensor.grad_fn()->add_pre_hook(std::make_unique<Hook>(std::move(call)));
}

void zero_gradients_of_numbers(const at::Tensor& root) {
  struct Hook final : autograd::FunctionPostHook {
    variable_list operator()(const variable_list& outputs,
                             const variable_list& /*inputs*/) override {
      variable_list zeros = outputs;
      for (at::Tensor& each : zeros) {
        if (each.defined()) each = each.new_zeros(each.sizes());
      }
      return zeros;
    }
  };
  for_each_node(root, [](autograd::Node& node) {
    if (node.num_outputs() > 0 && node.num_inputs() == 1 &&
        c10::multiply_integers(node.input_metadata(0).shape_as_dim_vector()) == 1) {
      node.add_post_hook(std::make_unique<Hook>());
    }
  });
}

void at_end_of_backward(std::function<void()> finish) {
  autograd::Engine::get_default_engine().queue_callback(std::move(finish));
}

int running_backward() { return autograd::get_current_graph_task_id(); }
bool is_in_derivative() { return running_backward() >= 0 && !c10::GradMode::is_enabled(); }
bool backward_keeps_graph() { return autograd::get_current_graph_task_keep_graph(); }

bool is_gradient_observed_at(autograd::Node& node) {
  const auto* requests = autograd::get_current_graph_task_exec_info();
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         (requests && requests->contains(&node) && requests->at(&node).captures_);
}

void name_as_weight_copy(const at::Tensor& copy) {
  autograd::impl::set_name(copy, kWeightCopyName);
}
bool is_weight_copy(const at::TensorBase& tensor) { return tensor.name() == kWeightCopyName; }

at::Tensor accumulating_leaf() {
  const GraphTask* task = running_graph_task();
  if (!task || !task->exec_info_.empty()) return {};  // As for `autograd.grad`.
  auto* next = autograd::get_current_node()->next_edge(0).function.get();
  const auto* accumulator = dynamic_cast<AccumulateGrad*>(next);
  return accumulator ? accumulator->variable : at::Tensor();
}

std::optional<at::Tensor> add_to_accumulated_gradient(
    c10::function_ref<void(const at::Tensor&)> add) {
  GraphTask* task = running_graph_task();
  const auto node = autograd::get_current_node();
  if (!task || !node->post_hooks().empty()) return std::nullopt;
  const autograd::Edge& edge = node->next_edge(0);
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
