#include "stoker/engine/loss.h"

#include <cmath>

#include "stoker/core/span.h"
#include "stoker/data/host_to_device.h"

namespace stoker::engine {

void Loss::validate() const {
  TORCH_CHECK_TYPE(mean.defined(), "the loss must be a tensor, but is undefined");
  TORCH_CHECK_VALUE(mean.numel() == 1, "the loss must be a scalar, but has shape ", mean.sizes(),
                    "; reduce it, for example with .mean()");
  TORCH_CHECK_TYPE(mean.is_floating_point(),
                   "the loss must be a real floating-point tensor, but is ", mean.scalar_type());
  TORCH_CHECK_VALUE(std::isfinite(count) && count >= 0,
                    "the count must be a finite number, 0 or more, but got ", count);
  TORCH_CHECK_VALUE(count == 0 || mean.requires_grad(),
                    "the loss does not depend on any trainable parameter; check for .detach(), "
                    "no_grad or a wholly frozen model");
}

double count_from(const Tree& count) {
  if (const auto* number = count.as<double>()) return *number;
  const auto* tensor = count.as<at::Tensor>();
  TORCH_CHECK_TYPE(tensor && tensor->numel() == 1, "the count must be one number, but got ",
                   count.describe(), "; to return more than (loss, count), use a dict");
  return tensor->item<double>();
}

const Tree* own_count(const Tree& output) {
  const auto* pair = output.as<Tree::List>();
  return pair && pair->size() == 2 ? &pair->back() : output.find("count");
}

Loss loss_from(const Tree& output, const DefaultCount& otherwise) {
  const Tree* mean = &output;
  if (const auto* pair = output.as<Tree::List>(); pair && pair->size() == 2) {
    mean = &pair->front();
  } else if (const Tree* named = output.find("loss")) {
    mean = named;
  }
  TORCH_CHECK_TYPE(mean->as<at::Tensor>(), "the loss must be a tensor, but got ", mean->describe(),
                   "; a forward function returns a loss, (loss, count) or a dict with 'loss'");
  const Tree* count = own_count(output);
  return {mean->tensor(), count ? count_from(*count) : otherwise.value()};
}

Tree prepared(const Tree& batch, at::Device device, const Precision& precision) {
  const Tree moved = data::HostToDeviceCopy(batch, device).batch();
  return precision.inputs ? tree::tree_cast(moved, *precision.inputs) : moved;
}

Outcome outcome_of(const Forward& forward, const Tree& batch, const Precision& precision) {
  const Span in_trace(phase::kForward);
  const DefaultCount count(batch);
  const Tree output = forward(batch);
  const Loss loss = loss_from(output, count);
  loss.validate();
  return {loss, output.map([&](const at::Tensor& tensor) {
            return precision.cast_output(tensor.detach());
          })};
}

}  // namespace stoker::engine
