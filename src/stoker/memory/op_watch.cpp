#include "stoker/memory/op_watch.h"

#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {
namespace {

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

bool is_batch_norm(const dispatch::ObservedOp& op) {
  constexpr size_t kIsTraining = 5;
  return std::string_view(op.name()) == "aten::batch_norm" && op.inputs()[kIsTraining].toBool();
}

std::vector<at::Tensor> ordinary_inputs_of(const dispatch::ObservedOp& op) {
  std::vector<at::Tensor> inputs;
  dispatch::for_each_tensor(op.inputs(), [&](const at::Tensor& input) {
    if (at::Tensor stored = dispatch::undisguised(input); is_ordinary(stored)) {
      inputs.push_back(std::move(stored));
    }
  });
  return inputs;
}

}  // namespace

OpWatch::OpWatch(Begin begin, std::function<void()> end)
    : observer_(
          dispatch::OpObserver::Purpose::measure,
          [this, begin = std::move(begin)](const dispatch::ObservedOp& op) {
            if (depth_++ > 0) return;
            const std::vector<at::Tensor> inputs = ordinary_inputs_of(op);
            begin({inputs, flops_of(op.name(), inputs), is_batch_norm(op)});
          },
          [this, end = std::move(end)](const dispatch::ObservedOp& /*op*/) {
            if (--depth_ == 0) end();
          }) {}

}  // namespace stoker::memory
