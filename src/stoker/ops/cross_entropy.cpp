// Cross-entropy that makes no tensor the size of the logits, where torch makes three. On a GPU it
// never waits for the host.

#include "stoker/ops/cross_entropy.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/one_hot.h>

#include <span>

#include "stoker/dispatch/graph.h"
#include "stoker/kernels/cross_entropy.h"
#include "stoker/kernels/cuda/launch.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

kernels::LogitRows rows_of(const at::Tensor& logits, const Labels& labels) {
  return {.rows = logits.size(0),
          .classes = logits.size(1),
          .logits = runtime::array_of(logits),
          .targets = labels.targets.const_data_ptr<int64_t>(),
          .class_weights = floats(labels.class_weights),
          .ignore_index = labels.ignore_index,
          .smoothing = static_cast<float>(labels.smoothing)};
}

struct RowLosses {
  at::Tensor losses;
  at::Tensor normalisers;
};

/// The loss of each row of contiguous `logits`.
RowLosses row_losses(Isa isa, const at::Tensor& logits, const Labels& labels) {
  RowLosses result{at::empty({logits.size(0)}, at::kFloat),
                   at::empty({logits.size(0), 2}, at::kFloat)};
  auto* normalisers = static_cast<kernels::RowNormaliser*>(result.normalisers.mutable_data_ptr());
  kernels::run(isa, kernels::CrossEntropy{rows_of(logits, labels), mutable_floats(result.losses),
                                          normalisers});
  return result;
}

/// Writes the gradient of the logits into `result`, which may be `logits` itself.
void logit_gradients(Isa isa, const at::Tensor& logits, const Labels& labels,
                     const at::Tensor& normalisers, const at::Tensor& loss_gradients,
                     const at::Tensor& result) {
  // First, as it may move copy-on-write logits.
  const kernels::MutableArray output = runtime::mutable_array_of(result);
  kernels::run(isa, kernels::CrossEntropyBackward{
                        rows_of(logits, labels),
                        static_cast<const kernels::RowNormaliser*>(normalisers.const_data_ptr()),
                        floats(loss_gradients), output});
}

bool cross_entropy_agrees(Isa isa) {
  const at::Tensor logits = runtime::sample({5, 37}) * 4;
  const Labels labels{at::arange(0, 35, 7, at::kLong), runtime::sample({37}, 1) + 2, 14, 0.25};
  const at::Tensor upstream = runtime::sample({5}, 2);
  const RowLosses ours = row_losses(isa, logits, labels);
  const at::Tensor gradient = at::empty(logits.sizes(), at::kFloat);
  logit_gradients(isa, logits, labels, ours.normalisers, upstream, gradient);
  return runtime::nearly_equal(
             ours.losses,
             at::cross_entropy_loss(logits, labels.targets, labels.class_weights,
                                    at::Reduction::None, labels.ignore_index, labels.smoothing)) &&
         runtime::nearly_equal(gradient, logit_gradients_by_torch(logits, labels, upstream));
}

constinit const runtime::KernelChoice kCrossEntropyChoice("cross-entropy", &cross_entropy_agrees);

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  struct Info {
    Isa isa;
    int64_t ignore_index;
    double smoothing;
    double divisor;
    c10::weak_intrusive_ptr<c10::StorageImpl> users_logits;
  };

  /// The rows' losses are summed and divided by `divisor`, if there is one.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const Labels& labels, std::optional<double> divisor, Isa isa) {
    const RowLosses rows = row_losses(isa, logits, labels);
    if (logits.requires_grad()) {
      context->save_for_backward(
          {snapshot(logits), labels.targets, labels.class_weights, rows.normalisers});
      SavedInfo<Info>::write(context, {isa, labels.ignore_index, labels.smoothing,
                                       divisor.value_or(1), logits.storage().getWeakStorageImpl()});
    }
    return divisor ? rows.losses.sum().div_(*divisor) : rows.losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const Labels labels{saved[1], saved[2], info.ignore_index, info.smoothing};
    const at::Tensor per_row = (gradients[0] / info.divisor).expand({logits.size(0)});
    if (needs_torch_ops(gradients[0])) {
      return {logit_gradients_by_torch(widened(as_input(logits, 0)), labels, per_row), {}, {}, {}};
    }

    // The gradient takes the logits' place if nothing else will read them.
    const bool is_last_use = info.users_logits.expired() && logits.storage().use_count() == 1 &&
                             !dispatch::backward_keeps_graph();
    const at::Tensor values = logits.contiguous();
    const at::Tensor result = is_last_use ? values : new_like(values);
    logit_gradients(info.isa, values, labels, saved[3].contiguous(), per_row.contiguous(), result);
    return {result, {}, {}, {}};
  }
};

/// The loss is fp32, whatever the logits are.
Routed<at::Tensor> in_fp32(const at::Tensor& logits, const at::Tensor& targets,
                           const Optional& class_weights, int64_t reduction,
                           const c10::SymInt& ignore_index, double smoothing) {
  if (!is_plain_float_or_half(logits) || !is_plain_cpu(targets)) return kUnusualTensor;
  if (targets.scalar_type() != at::kLong) return Declined{"the targets are not class indices"};
  if (logits.dim() != 2 || logits.numel() == 0 || targets.dim() != 1 ||
      targets.size(0) != logits.size(0)) {
    return kUnusualShape;
  }
  const Labels labels{targets.contiguous(), or_undefined(class_weights), ignore_index.expect_int(),
                      smoothing};
  const at::Tensor& weights = labels.class_weights;
  if (!is_absent_or_vector(weights, logits.size(1)) ||
      (weights.defined() && (weights.dim() != 1 || weights.requires_grad()))) {
    return Declined{"unusual class weights"};
  }
  const std::optional<double> total_weight = labels.total_weight(logits.size(1));
  if (!total_weight || !is_valid_smoothing(smoothing)) return Declined{"a value out of range"};
  if (*total_weight == 0) return Declined{"no target has any weight"};
  const std::optional<Isa> isa = kCrossEntropyChoice.get();
  if (!isa) return kNoKernel;

  std::optional<double> divisor;
  if (reduction != at::Reduction::None)
    divisor = reduction == at::Reduction::Mean ? *total_weight : 1;
  return CrossEntropy::apply(logits.contiguous(), labels, divisor, *isa);
}

Routed<at::Tensor> cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                 const Optional& class_weights, int64_t reduction,
                                 const c10::SymInt& ignore_index, double smoothing) {
  if (!plain_and_alike(logits, or_undefined(class_weights))) return kUnusualTensor;
  Routed<at::Tensor> routed =
      in_fp32(logits, targets, class_weights, reduction, ignore_index, smoothing);
  if (auto* loss = std::get_if<at::Tensor>(&routed)) *loss = loss->to(logits.scalar_type());
  return routed;
}

/// Autocast would make an fp32 copy of the logits.
constexpr auto kUnderAutocast = [](at::ScalarType /*type*/, const auto&... arguments) {
  Routed<at::Tensor> routed = in_fp32(arguments...);
  return std::holds_alternative<Declined>(routed) ? kNothingToDo : routed;  // Counted further on.
};

const FrontRoute<at::_ops::cross_entropy_loss, BeforeAutocast, kUnderAutocast>
    kAutocastCrossEntropy;
const Route<at::_ops::cross_entropy_loss, &cross_entropy,
            &at::compositeimplicitautograd::cross_entropy_loss_symint>
    kCrossEntropy;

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
    runtime::launch(
        logits.device(),
        {cuda::CrossEntropy{rows_of(logits, labels), mutable_floats(losses), mutable_floats(counts),
                            static_cast<kernels::RowNormaliser*>(normalisers.mutable_data_ptr())}});
  }

  at::Tensor losses, counts, normalisers;
};

at::Tensor gradients_on_gpu(const at::Tensor& logits, const Labels& labels,
                            const at::Tensor& normalisers, const at::Tensor& loss_gradients) {
  at::Tensor result = new_like(logits);
  runtime::launch(logits.device(),
                  {cuda::CrossEntropyBackward{
                      rows_of(logits, labels),
                      static_cast<const kernels::RowNormaliser*>(normalisers.const_data_ptr()),
                      floats(loss_gradients), mutable_array_of(result)}});
  return result;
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
      gradients_on_gpu(on_gpu, moved, ours.normalisers, upstream.to(device));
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
                            const Labels& labels, int64_t reduction) {
    const GpuRows rows(logits, labels);
    const at::Tensor total = rows.counts.sum();
    at::_assert_async(total.eq(total), "cross_entropy: a target is out of range");
    const at::Tensor divisor = reduction == at::Reduction::Mean ? total : at::Tensor();
    context->save_for_backward(
        {logits, labels.targets, labels.class_weights, rows.normalisers, divisor});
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
      return {logit_gradients_by_torch(widened(logits), labels, per_row), {}, {}};
    }
    return {
        gradients_on_gpu(logits.contiguous(), labels, saved[3].contiguous(), per_row.contiguous()),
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
  if (!kGpuKernel.runs_on(logits.device())) return Declined{"the kernel failed its check"};

  const Labels labels{targets.contiguous(), weights.defined() ? weights.contiguous() : weights,
                      ignore_index.expect_int(), smoothing};
  const at::Tensor loss = GpuCrossEntropy::apply(logits.contiguous(), labels, reduction);
  return dispatch::autocast_type(logits.device().type()) ? loss : loss.to(logits.scalar_type());
}

bool with_cuda_kernels(const dispatch::ScopeSettings& scope) { return scope.cuda_kernels; }

const Route<at::_ops::cross_entropy_loss, &cross_entropy_on_gpu,
            &at::compositeimplicitautograd::cross_entropy_loss_symint, &with_cuda_kernels>
    kGpuCrossEntropy(On::gpus);

}  // namespace

std::optional<double> Labels::total_weight(int64_t classes) const {
  const float* weights = floats(class_weights);
  double total = 0;
  for (const int64_t target : std::span(targets.const_data_ptr<int64_t>(), targets.numel())) {
    if (target == ignore_index) continue;
    if (target < 0 || target >= classes) return std::nullopt;
    total += weights ? weights[target] : 1;
  }
  return total;
}

at::Tensor logit_gradients_by_torch(const at::Tensor& logits, const Labels& labels,
                                    const at::Tensor& loss_gradients) {
  const int64_t classes = logits.size(1);
  const at::Tensor ignored = labels.targets == labels.ignore_index;
  at::Tensor shares =
      at::one_hot(labels.targets.masked_fill(ignored, 0), classes).to(logits.scalar_type()) *
          (1 - labels.smoothing) +
      labels.smoothing / static_cast<double>(classes);
  if (labels.class_weights.defined()) shares = shares * labels.class_weights;
  return loss_gradients.masked_fill(ignored, 0).unsqueeze(1) *
         (logits.softmax(1) * shares.sum(1, /*keepdim=*/true) - shares);
}

}  // namespace stoker::ops
