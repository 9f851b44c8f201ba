#include "stoker/ops/gpu_chunked_loss.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "stoker/kernels/cuda/launch.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

/// cuBLAS has its fast kernels only for sizes and strides that are multiples of this.
constexpr int64_t kMatmulAlignment = 8;

/// c = a b, or with `accumulate`, c += a b. `c` is fp32, and no 16-bit result comes between.
void wide_matmul(at::Tensor c, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
  if (c.numel() == 0) return;
  if (a.scalar_type() == at::kFloat) {
    accumulate ? c.addmm_(a, b) : at::mm_out(c, a, b);
  } else {
    accumulate ? at::addmm_out(c, c, a, b, at::kFloat) : at::mm_out(c, a, b, at::kFloat);
  }
}

/// cuBLAS sums bf16 into fp32 from Ampere on, and torch refuses fp16 if it is to sum that in fp16.
bool has_wide_matmul(c10::Device device, at::ScalarType type) {
  constexpr int kAmpere = 80;
  if (type == at::kBFloat16) return runtime::cuda_capability(device) >= kAmpere;
  return type == at::kFloat ||
         (type == at::kHalf && !at::globalContext().allowFP16AccumulationCuBLAS());
}

bool head_loss_agrees_in(at::ScalarType type, c10::Device device) {
  const at::Tensor input = runtime::sample({5, 16}).to(type);
  const at::Tensor weight = runtime::sample({2053, 16}, 1).to(type);
  const Labels labels{at::arange(-1, 34, 7, at::kLong), runtime::sample({2053}, 2) + 2, -1, 0.25};
  const at::Tensor upstream = runtime::sample({5}, 3);
  const at::Tensor logits = at::linear(widened(input), widened(weight));
  const at::Tensor slopes = logit_gradients_by_torch(logits, labels, upstream);

  const auto room = [&](const at::Tensor& like) { return widened(like).to(device); };
  const HeadGradients ours{room(input), room(weight)};
  const at::Tensor losses =
      GpuChunkedLoss({input.to(device), weight.to(device)}, at::arange(5, at::kLong).to(device),
                     {labels.targets.to(device), labels.class_weights.to(device), -1, 0.25}, true)
          .run(upstream.to(device), ours);
  wide_matmul(ours.dx, input.to(device), weight.slice(0, 0, 16).to(device), /*accumulate=*/true);
  // The program may have TF32 on, so even fp32 gets only the digits of bf16.
  const auto is_near = [](const at::Tensor& got, const at::Tensor& wanted) {
    return (got.cpu() - wanted).norm().item<double>() <= 5e-2 * wanted.norm().item<double>();
  };
  return is_near(losses, at::cross_entropy_loss(logits, labels.targets, labels.class_weights,
                                                at::Reduction::None, -1, labels.smoothing)) &&
         is_near(ours.dw, slopes.t().mm(widened(input))) &&
         is_near(ours.dx,
                 slopes.mm(widened(weight)) + widened(input).mm(widened(weight).slice(0, 0, 16)));
}

constinit const runtime::CudaKernel kHeadLossKernel("head loss", [](c10::Device device) {
  return std::ranges::all_of(std::array{at::kFloat, at::kBFloat16, at::kHalf}, [&](auto type) {
    return !has_wide_matmul(device, type) || head_loss_agrees_in(type, device);
  });
});

}  // namespace

bool GpuChunkedLoss::runs_on(c10::Device device, at::ScalarType type) {
  return runtime::cuda_capability(device) && has_wide_matmul(device, type) &&
         kHeadLossKernel.runs_on(device);
}

GpuChunkedLoss::GpuChunkedLoss(Head head, at::Tensor rows, Labels labels, bool trains_weight)
    : head_(std::move(head)),
      rows_(std::move(rows)),
      labels_(std::move(labels)),
      trains_weight_(trains_weight) {}

/// Each chunk reads the weight twice, and reads and writes any gradient of it. With fewer rows than
/// these, that would take longer than the arithmetic. A narrow head's chunk is kept within about
/// twice its fp32 weight, unless that is tiny.
int64_t GpuChunkedLoss::max_rows() const {
  constexpr int64_t kAlwaysFits = int64_t{32} << 20;
  const int64_t efficient = trains_weight_ ? 2048 : 1024;
  const int64_t logit_bytes = head_.input.element_size();
  return std::max({std::min(efficient, 8 * head_.features() / logit_bytes),
                   kAlwaysFits / (padded_classes() * logit_bytes), int64_t{1}});
}

int64_t GpuChunkedLoss::padded_classes() const {
  return kernels::round_up(head_.classes(), kMatmulAlignment);
}

bool GpuChunkedLoss::is_ready(const at::Tensor& by_class) const {
  return by_class.dtype() == head_.input.dtype() && by_class.size(0) == padded_classes();
}

/// In the logits' type, and with zeros for the classes that are added.
at::Tensor GpuChunkedLoss::padded(const at::Tensor& by_class) const {
  if (is_ready(by_class)) return by_class;
  std::vector<int64_t> sizes = by_class.sizes().vec();
  sizes.front() = padded_classes();
  at::Tensor result = head_.input.new_empty(sizes);
  result.slice(0, 0, head_.classes()).copy_(by_class);
  result.slice(0, head_.classes()).zero_();
  return result;
}

int64_t GpuChunkedLoss::max_bytes(int64_t rows) const {
  const int64_t logit_bytes = head_.input.element_size();
  const int64_t per_row = (padded_classes() + head_.features()) * logit_bytes +
                          head_.features() * int64_t{sizeof(float)};
  const int64_t copied = is_ready(head_.weight) ? 0 : padded_classes() * head_.features();
  return std::min(rows, max_rows()) * per_row + copied * logit_bytes;
}

at::Tensor GpuChunkedLoss::run(const at::Tensor& upstream, const HeadGradients& gradients) const {
  const auto& [dx, dw, db] = gradients;
  const int64_t count = rows_.size(0);
  const int64_t classes = head_.classes();
  // The rest is never one class alone, whose gradient torch would take for a bias to add.
  const int64_t rest = classes % kMatmulAlignment;
  const int64_t aligned = std::max<int64_t>(classes - rest - (rest == 1 ? kMatmulAlignment : 0), 0);
  const at::Tensor weight = padded(head_.weight);
  const at::Tensor bias = head_.bias.defined() ? padded(head_.bias.flatten()) : head_.bias;
  const at::Tensor per_row = upstream.defined() ? upstream.expand({count}).contiguous() : upstream;
  const int64_t even = kernels::divide_up(count, kernels::divide_up(count, max_rows()));
  const int64_t height = std::min({kernels::round_up(even, 128), max_rows(), count});
  const at::Tensor buffer = head_.input.new_empty({height, padded_classes()});
  at::Tensor losses = buffer.new_empty({count}, at::kFloat);

  for (int64_t top = 0; top < count; top += height) {
    const at::Tensor rows = rows_.slice(0, top, top + height);
    const at::Tensor input = head_.input.index_select(0, rows);
    at::Tensor logits = buffer.slice(0, 0, rows.size(0));
    bias.defined() ? at::addmm_out(logits, bias, input, weight.t())
                   : at::mm_out(logits, input, weight.t());
    kernels::LogitRows of_chunk = logit_rows(logits.slice(1, 0, classes), labels_);
    of_chunk.targets += top;
    runtime::launch(logits.device(), {kernels::cuda::CrossEntropyInPlace{
                                         of_chunk, runtime::mutable_array_of(logits),
                                         padded_classes(), mutable_floats(losses) + top,
                                         per_row.defined() ? floats(per_row) + top : nullptr}});

    if (dx.defined()) {
      const at::Tensor sums = dx.new_empty(input.sizes());
      wide_matmul(sums, logits, weight, /*accumulate=*/false);
      dx.index_copy_(0, rows, sums);
    }
    if (dw.defined()) {
      wide_matmul(dw.slice(0, 0, aligned), logits.slice(1, 0, aligned).t(), input, top > 0);
      wide_matmul(dw.slice(0, aligned), logits.slice(1, aligned, classes).t(), input, top > 0);
    }
    if (db.defined()) db.add_(logits.sum(0, false, at::kFloat).slice(0, 0, classes));
  }
  return losses;
}

}  // namespace stoker::ops
