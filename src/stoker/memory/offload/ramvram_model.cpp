#include <c10/core/GradMode.h>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"
#include "stoker/memory.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/memory/planned_hooks.h"
#include "stoker/memory/train_state.h"
#include "stoker/ops/deferred.h"

namespace stoker {
namespace {

using memory::Gauge;
using memory::in_units;
using memory::Limit;

/// The limit begins when backward first reaches one of the outputs.
void limit_backward(const Tree& outputs, c10::Device device, Limit limit) {
  const auto limited = std::make_shared<std::atomic<int>>(-1);
  for (const at::Tensor& output : outputs.tensors()) {
    if (!output.grad_fn() || dispatch::is_deferred(output)) continue;
    dispatch::before_backward_of(output, [=] {
      if (limited->exchange(dispatch::running_backward()) == dispatch::running_backward()) return;
      const auto gauge = std::make_shared<Gauge>(device, limit);
      dispatch::at_end_of_backward([gauge] { gauge->check(); });
    });
  }
}

}  // namespace

RAMVRAMModel::RAMVRAMModel(ModelRef model, const OffloadOptions& options)
    : model_(std::move(model)) {
  const memory::OffloadSetup setup(options, /*default_percent=*/80);
  store_ = setup.store;
  limit_bytes_ = setup.limit_bytes;
  int64_t largest = 0;
  for (const at::Tensor& weight : memory::offloadable_weights(*model_, device(), true)) {
    largest = std::max(largest, memory::bytes_spanned_by(weight).numel());
  }
  TORCH_CHECK_VALUE(2 * largest <= limit_bytes(), "the limit of ", in_units(limit_bytes()),
                    " cannot hold the model's largest weight and its gradient; the budget must be "
                    "more than '",
                    memory::as_budget(2 * largest), "'");
  const int64_t spare = limit_bytes() - 2 * largest;
  weights_ = std::make_shared<memory::OffloadedWeights>(model_, store_, /*is_exclusive=*/true);
  weights_->set_prefetch_bytes(std::min(spare / 4, 3 * largest));
  weights_->adopt();
  activations_ = std::make_shared<memory::OffloadedActivations>(store_, spare / 4);
}

c10::Device RAMVRAMModel::device() const { return store_->device(); }
OffloadTraffic RAMVRAMModel::traffic() const { return store_->traffic(); }

Tree RAMVRAMModel::run(const std::function<Tree(const Tree&)>& forward, const Tree& inputs) {
  weights_->end_pass();
  weights_->adopt();
  const int64_t resident = memory::resident_bytes(memory::weights_and_buffers(*model_), device());
  Limit limit{limit_bytes() - resident, limit_bytes()};
  Gauge gauge(device(), limit);
  Tree outputs;
  {
    // Weights are copied to the device only within a scope. A blank one changes nothing else.
    std::optional<dispatch::Scope> scope;
    if (!dispatch::current_scope()) scope.emplace(dispatch::shared({.device = device().type()}));
    memory::PlannedHooks hooks(weights_, activations_, /*recomputed_blocks=*/0);
    outputs = forward(inputs.map([&](const at::Tensor& input) {
      return input.device() == device() ? input : input.to(device());
    }));
    hooks.make_room();
  }
  // Logits that have no loss beside them are about to be read, and that belongs within the limit.
  const std::vector<at::Tensor> tensors = outputs.tensors();
  if (std::ranges::none_of(tensors, [](const at::Tensor& each) { return each.dim() == 0; })) {
    std::ranges::for_each(tensors, dispatch::store_deferred);
  }
  gauge.check();
  limit.room_bytes -= gauge.bytes();
  limit_backward(outputs, device(), limit);
  if (!c10::GradMode::is_enabled()) weights_->end_pass();
  return outputs;
}

std::string RAMVRAMModel::report() const {
  return c10::str(
      "RAMVRAMModel: ",
      in_units(memory::total_bytes(memory::offloadable_weights(*model_, device(), true))),
      " of weights visit ", device(), " within ", in_units(limit_bytes()), "; ",
      store_->describe_traffic());
}

}  // namespace stoker
