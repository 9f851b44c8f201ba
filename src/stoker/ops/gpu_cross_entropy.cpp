// Cross-entropy of stored logits on a GPU. It keeps one tensor of their size and type, where torch
// makes three in fp32, and the host never waits.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>

#include "stoker/dispatch/graph.h"
#include "stoker/kernels/cuda/launch.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/cross_entropy.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

namespace cuda = kernels::cuda;
using runtime::is_plain_gpu;

/// torch gives each of such rows a warp, where a whole block of threads would be mostly idle.
constexpr int64_t kFewClasses = 1024;

struct GpuRows {
  GpuRows(const at::Tensor& logits, const Labels& labels) {
    const at::TensorOptions options = logits.options().dtype(at::kFloat);
    losses = at::empty({logits.size(0)}, options);
    counts = at::empty({logits.size(0)}, options);
    normalisers = at::empty({logits.size(0), 2}, options);
    runtime::launch(logits.device(),
                    {cuda::CrossEntropy{
                        logit_rows(logits, labels), mutable_floats(losses), mutable_floats(counts),
                        static_cast<kernels::RowNormaliser*>(normalisers.mutable_data_ptr())}});
  }

  at::Tensor losses, counts, normalisers;
};

/// Overwrites contiguous logits with their gradient.
at::Tensor gradients_on_gpu(at::Tensor logits, const Labels& labels, const at::Tensor& normalisers,
                            const at::Tensor& loss_gradients) {
  const kernels::MutableArray result = mutable_array_of(logits);
  runtime::launch(logits.device(),
                  {cuda::CrossEntropyBackward{
                      logit_rows(logits, labels),
                      static_cast<const kernels::RowNormaliser*>(normalisers.const_data_ptr()),
                      floats(loss_gradients), result}});
  return logits;
}

bool gpu_agrees_in(at::ScalarType type, c10::Device device) {
  const at::Tensor logits = (runtime::sample({5, 2053}) * 4).to(type);
  const Labels labels{at::arange(0, 35, 7, at::kLong), runtime::sample({2053}, 1) + 2, 14, 0.25};
  const at::Tensor upstream = runtime::sample({5}, 2);
  const at::Tensor on_gpu = logits.to(device);
  const Labels moved{labels.targets.to(device), labels.class_weights.to(device),
                     labels.ignore_index, labels.smoothing};
  const GpuRows ours(on_gpu, moved);
  const at::Tensor gradient =
      gradients_on_gpu(on_gpu.clone(), moved, ours.normalisers, upstream.to(device));
  return runtime::nearly_equal(
             ours.losses.cpu(),
             at::cross_entropy_loss(widened(logits), labels.targets, labels.class_weights,
                                    at::Reduction::None, labels.ignore_index, labels.smoothing)) &&
         widened(gradient.cpu())
             .allclose(logit_gradients_by_torch(widened(logits), labels, upstream),
                       is_half(type) ? 1e-2 : 1e-4, 1e-6);
}

constinit const runtime::CudaKernel kGpuKernel("cross-entropy", [](c10::Device device) {
  return gpu_agrees_in(at::kFloat, device) && gpu_agrees_in(at::kBFloat16, device) &&
         gpu_agrees_in(at::kHalf, device);
});

struct GpuCrossEntropy : torch::autograd::Function<GpuCrossEntropy> {
  struct Info {
    int64_t ignore_index;
    double smoothing;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const Labels& labels, int64_t reduction, bool is_differentiated) {
    const GpuRows rows(logits, labels);
    const at::Tensor total = rows.counts.sum();
    at::_assert_async(total.eq(total), "cross_entropy: a target is out of range");
    const at::Tensor divisor = reduction == at::Reduction::Mean ? total : at::Tensor();
    // torch saves no logits, so a program may go on to change them.
    context->save_for_backward({is_differentiated ? logits.clone() : at::Tensor(), labels.targets,
                                labels.class_weights, rows.normalisers, divisor});
    SavedInfo<Info>::write(context, {labels.ignore_index, labels.smoothing});
    if (reduction == at::Reduction::None) return rows.losses;
    return divisor.defined() ? rows.losses.sum().div_(divisor) : rows.losses.sum();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const Labels labels{saved[1], saved[2], info.ignore_index, info.smoothing};
    const at::Tensor per_row =
        (saved[4].defined() ? gradients[0] / saved[4] : gradients[0]).expand({logits.size(0)});
    if (c10::GradMode::is_enabled() || !is_plain_gpu(gradients[0]) ||
        dispatch::has_tangent(gradients[0])) {
      return {logit_gradients_by_torch(widened(as_input(logits, 0)), labels, per_row), {}, {}, {}};
    }
    at::Tensor own = dispatch::backward_keeps_graph() ? logits.clone(at::MemoryFormat::Contiguous)
                                                      : logits.contiguous();
    return {gradients_on_gpu(std::move(own), labels, saved[3].contiguous(), per_row.contiguous()),
            {},
            {},
            {}};
  }
};

Routed<at::Tensor> cross_entropy_on_gpu(const at::Tensor& logits, const at::Tensor& targets,
                                        const Optional& class_weights, int64_t reduction,
                                        const c10::SymInt& ignore_index, double smoothing) {
  const at::Tensor weights = or_undefined(class_weights);
  const auto is_beside_logits = [&](const at::Tensor& tensor, at::ScalarType type, int dim) {
    return is_plain_gpu(tensor) && tensor.device() == logits.device() &&
           tensor.scalar_type() == type && tensor.dim() == 1 && tensor.size(0) == logits.size(dim);
  };
  if (!is_plain_gpu(logits) || (logits.scalar_type() != at::kFloat && !is_half(logits))) {
    return Declined{"not a plain GPU tensor of fp32, bf16 or fp16"};
  }
  if (logits.dim() != 2 || logits.numel() == 0) return kUnusualShape;
  if (logits.size(1) <= kFewClasses) return Declined{"few classes"};
  if (!is_beside_logits(targets, at::kLong, 0))
    return Declined{"the targets are not class indices"};
  if (weights.defined() && (!is_beside_logits(weights, at::kFloat, 1) || weights.requires_grad())) {
    return Declined{"unusual class weights"};
  }
  if (!is_valid_smoothing(smoothing)) return Declined{"a value out of range"};
  if (!kGpuKernel.runs_on(logits.device())) return Declined{"the kernel has not passed its check"};

  const Labels labels{targets.contiguous(), weights.defined() ? weights.contiguous() : weights,
                      ignore_index.expect_int(), smoothing};
  const at::Tensor loss =
      GpuCrossEntropy::apply(logits.contiguous(), labels, reduction,
                             c10::GradMode::is_enabled() && logits.requires_grad());
  return dispatch::autocast_type(logits.device().type()) ? loss : loss.to(logits.scalar_type());
}

bool with_cuda_kernels(const dispatch::ScopeSettings& scope) { return scope.cuda_kernels; }

const Route<at::_ops::cross_entropy_loss, &cross_entropy_on_gpu,
            &at::compositeimplicitautograd::cross_entropy_loss_symint, &with_cuda_kernels>
    kGpuCrossEntropy(On::gpus);

}  // namespace
}  // namespace stoker::ops
