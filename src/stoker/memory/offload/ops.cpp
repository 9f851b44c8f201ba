// What an op does with an offloaded tensor.

#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/scope.h"
#include "stoker/memory/offload/weights.h"

namespace stoker::memory {
namespace {

at::Tensor copy_if_offloaded(const at::Tensor& tensor) {
  const OffloadBuffer* buffer = OffloadBuffer::of(tensor);
  const auto owner = buffer ? buffer->weights.lock() : nullptr;
  return owner && tensor.numel() > 0 ? owner->device_copy(tensor) : tensor;
}

/// Runs the op on the tensors where they are. Outside a scope, a tensor that is made in the
/// likeness of one on the disk is allocated there too, so that any optimizer's state is.
void run_offloaded(const dispatch::BoxedOp& op, bool is_in_scope) {
  const c10::FunctionSchema& schema = op.schema();
  allocator::Spill* spill = nullptr;
  std::shared_ptr<OffloadedWeights> owner;
  dispatch::for_each_tensor(op.arguments(), [&](const at::Tensor& tensor) {
    const OffloadBuffer* buffer = OffloadBuffer::of(tensor);
    if (!buffer) return;
    if (buffer->spill) spill = buffer->spill;
    if (const auto weights = buffer->weights.lock()) owner = weights;
  });
  if (owner && schema.is_mutable()) owner->drop_copies();
  {
    const dispatch::NoInterceptGuard inside;
    const bool makes_state = spill && !is_in_scope &&
                             (schema.name().ends_with("_like") || schema.name() == "aten::clone");
    const allocator::SpillGuard results(makes_state ? spill : allocator::SpillGuard::current());
    std::optional<allocator::UnmapGuard> what_it_touches;
    if (schema.is_mutable() || !schema.arguments().front().alias_info()) what_it_touches.emplace();
    op.run();
  }
  if (!is_in_scope || !owner || schema.is_mutable()) return;

  // An op such as `to` or `reshape` may have made a copy and not a view.
  for (c10::IValue& result : op.results()) {
    if (!result.isTensor() || !result.toTensor().is_cpu() || OffloadBuffer::of(result.toTensor()))
      continue;
    const allocator::UnmapGuard what_it_read;
    result = result.toTensor().to(owner->device());
  }
}

/// A weight that is written to, or viewed, stays offloaded. A view is copied when it is read.
void run(const dispatch::BoxedOp& op) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const std::span arguments = op.arguments();
  const bool is_in_scope = dispatch::current_scope() != nullptr;
  for (size_t i = 0; i < declared.size() && is_in_scope; ++i) {
    if (!declared[i].alias_info()) dispatch::replace_tensors(arguments[i], copy_if_offloaded);
  }
  bool has_offloaded = false;
  dispatch::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    has_offloaded = has_offloaded || OffloadBuffer::of(tensor);
  });
  has_offloaded ? run_offloaded(op, is_in_scope) : op.run();
}

constexpr dispatch::Interceptor kInterceptor{
    [](const at::Tensor& tensor) { return OffloadBuffer::of(tensor) != nullptr; }, &run};

}  // namespace

void route_offloaded_tensors() {
  dispatch::install_routes();
  dispatch::offloaded_interceptor = &kInterceptor;
}

}  // namespace stoker::memory
