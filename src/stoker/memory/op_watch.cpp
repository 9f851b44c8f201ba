#include "stoker/memory/op_watch.h"

#include <ATen/record_function.h>

#include "stoker/dispatch/marks.h"
#include "stoker/memory/tensor_metadata.h"
#include "stoker/ops/disguise.h"

namespace stoker::memory {
namespace {

thread_local OpWatch* watch = nullptr;

int64_t flops_of(std::string_view op, std::span<const at::Tensor> inputs) {
  if (op == "aten::addmm" || op == "aten::baddbmm") {
    op = "aten::mm";
    inputs = inputs.subspan(std::min<size_t>(inputs.size(), 1));
  }
  if (inputs.size() < 2 || inputs[0].numel() == 0 || inputs[1].dim() < 2) return 0;
  const at::Tensor& left = inputs[0];
  const at::Tensor& right = inputs[1];
  if (op == "aten::linear") return 2 * left.numel() * right.size(0);
  if (op == "aten::mm" || op == "aten::bmm" || op == "aten::matmul") {
    return 2 * left.numel() * right.size(-1);
  }
  if (op == "aten::scaled_dot_product_attention") return 4 * left.numel() * right.size(-2);
  const bool is_convolution = op.starts_with("aten::conv") && left.dim() == right.dim();
  return is_convolution ? 2 * left.numel() / left.size(1) * right.numel() : 0;
}

bool is_batch_norm(const at::RecordFunction& op) {
  constexpr size_t kIsTraining = 5;
  return std::string_view(op.name()) == "aten::batch_norm" && op.inputs()[kIsTraining].toBool();
}

}  // namespace

OpWatch::OpWatch(Begin begin, std::function<void()> end)
    : begin_(std::move(begin)), end_(std::move(end)), outer_(std::exchange(watch, this)) {
  const auto on_begin = [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
    if (!watch || watch->depth_++ > 0) return nullptr;
    std::vector<at::Tensor> inputs;
    dispatch::for_each_tensor(op.inputs(), [&](const at::Tensor& input) {
      if (at::Tensor stored = ops::undisguised(input); is_ordinary(stored)) {
        inputs.push_back(std::move(stored));
      }
    });
    watch->begin_({inputs, flops_of(op.name(), inputs), is_batch_norm(op)});
    return nullptr;
  };
  const auto on_end = [](const at::RecordFunction& /*op*/, at::ObserverContext* /*context*/) {
    if (watch && --watch->depth_ == 0) watch->end_();
  };
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_begin, on_end)
                                             .needsInputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

OpWatch::~OpWatch() {
  at::removeCallback(callback_);
  watch = outer_;
}

}  // namespace stoker::memory
