#include "stoker/ops/linear_cross_entropy.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>

#include <algorithm>

#include "stoker/core/options.h"
#include "stoker/kernels/job.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/logit_rows.h"
#include "stoker/ops/matmul.h"
#include "stoker/runtime/autocast.h"
#include "stoker/runtime/watchers.h"

namespace stoker {
namespace ops {
namespace {

using Wanted = std::array<bool, 3>;  // The gradients of the input, the weight and the bias.

/// A linear layer with a valid target for each of its rows.
struct Head {
  at::Tensor input, weight, bias, targets;
  double smoothing;

  /// About 16 MiB of logits, but enough rows that the products stay efficient.
  int64_t rows_per_chunk() const {
    const int64_t most = std::max<int64_t>((int64_t{4} << 20) / weight.size(0), 128);
    return kernels::divide_up(input.size(0), kernels::divide_up(input.size(0), most));
  }
};

struct Sweep {
  at::Tensor losses;
  std::array<at::Tensor, 3> gradients;
};

/// Goes through the rows in chunks. `upstream` is the gradient of each row's loss.
Sweep sweep_by_torch(const Head& head, const at::Tensor& upstream, Wanted wanted) {
  std::vector<at::Tensor> losses;
  std::vector<at::Tensor> input_gradients;
  Sweep result;
  const auto add_to = [](at::Tensor& total, const at::Tensor& part) {
    total = total.defined() ? total + part : part;
  };
  const at::ScalarType wide = c10::promoteTypes(head.input.scalar_type(), at::kFloat);
  const int64_t chunk = head.rows_per_chunk();
  for (int64_t top = 0; top < head.input.size(0); top += chunk) {
    const at::Tensor rows = head.input.slice(0, top, top + chunk);
    const Labels labels{head.targets.slice(0, top, top + chunk), {}, -1, head.smoothing};
    const at::Tensor logits = at::linear(rows, head.weight, head.bias).to(wide);
    losses.push_back(at::cross_entropy_loss(logits, labels.targets, {}, at::Reduction::None, -1,
                                            head.smoothing));
    if (wanted == Wanted{}) continue;
    const at::Tensor slope =
        logit_gradients_by_torch(logits, labels, upstream.slice(0, top, top + chunk))
            .to(rows.scalar_type());
    if (wanted[0]) input_gradients.push_back(slope.mm(head.weight));
    if (wanted[1]) add_to(result.gradients[1], slope.t().mm(rows).to(wide));
    if (wanted[2]) add_to(result.gradients[2], slope.sum(0, false, wide));
  }
  result.losses = at::cat(losses);
  if (wanted[0]) result.gradients[0] = at::cat(input_gradients);
  return result;
}

/// The same by kernels, in one buffer that holds a chunk's logits and then their gradient.
Sweep sweep_by_kernels(Isa products, Isa losses, const Head& head, const at::Tensor& upstream,
                       Wanted wanted) {
  const at::Tensor& input = head.input;
  const int64_t chunk = head.rows_per_chunk();
  const at::Tensor buffer = input.new_empty({chunk, head.weight.size(0)});
  const at::Tensor bias = head.bias.defined() ? head.bias.contiguous() : head.bias;
  Sweep result{input.new_empty({input.size(0)})};
  auto& [dx, dw, db] = result.gradients;
  if (wanted[0]) dx = input.new_empty(input.sizes());
  if (wanted[1]) dw = input.new_empty(head.weight.sizes());
  if (wanted[2]) db = input.new_zeros({head.weight.size(0)});

  for (int64_t top = 0; top < input.size(0); top += chunk) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, top, top + chunk); };
    const at::Tensor rows = part(input);
    const at::Tensor logits = buffer.narrow(0, 0, rows.size(0));
    const Labels labels{part(head.targets).contiguous(), {}, -1, head.smoothing};
    multiply_into(products, logits, rows, head.weight.t(), 1, bias);
    const RowLosses found = row_losses(losses, logits, labels);
    part(result.losses).copy_(found.losses);
    if (wanted == Wanted{}) continue;
    logit_gradients(losses, logits, labels, found.normalisers, part(upstream).contiguous(), logits);
    if (wanted[0]) multiply_into(products, part(dx), logits, head.weight);
    if (wanted[1]) multiply_into(products, dw, logits.t(), rows, 1, {}, /*accumulate=*/top > 0);
    if (wanted[2]) db.add_(logits.sum(0));
  }
  return result;
}

Sweep sweep(const Head& head, const at::Tensor& upstream, Wanted wanted) {
  const bool plain = is_plain_float(head.input) && is_plain_float(head.weight) &&
                     (!head.bias.defined() || is_plain_float(head.bias)) &&
                     is_plain_cpu(head.targets) && !needs_torch_ops(upstream);
  const std::optional<Isa> products = plain ? product_isa() : std::nullopt;
  const std::optional<Isa> losses = plain ? cross_entropy_isa() : std::nullopt;
  return products && losses ? sweep_by_kernels(*products, *losses, head, upstream, wanted)
                            : sweep_by_torch(head, upstream, wanted);
}

/// The gradients of a sum of losses are known up to a factor, so the forward pass makes them while
/// it has the logits. Any other backward pass computes the logits again.
struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  struct Facts {
    double smoothing;
    bool summed;
    Wanted wanted;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& targets, const Facts& facts) {
    const Head head{input, weight, bias.value_or(at::Tensor()), targets, facts.smoothing};
    const at::Tensor ones = input.new_ones({1}).expand({input.size(0)});
    const Sweep result = sweep(head, ones, facts.summed ? facts.wanted : Wanted{});
    const auto& [dx, dw, db] = result.gradients;
    context->save_for_backward({input, weight, head.bias, targets, dx, dw, db});
    Note<Facts>::write(context, facts);
    return facts.summed ? result.losses.sum() : result.losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Facts& facts = Note<Facts>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& upstream = gradients[0];
    variable_list result(5);
    if (facts.summed && !c10::GradMode::is_enabled()) {
      const bool is_last_use =
          !torch::autograd::get_current_graph_task_keep_graph() && is_plain_cpu(upstream);
      for (size_t i = 0; i < 3; ++i) {
        const at::Tensor& unit = saved[4 + i];
        if (unit.defined()) result[i] = is_last_use ? unit.mul_(upstream) : unit * upstream;
      }
    } else {
      const Head head{saved[0], saved[1], saved[2], saved[3], facts.smoothing};
      std::ranges::copy(sweep(head, upstream.expand({saved[0].size(0)}), facts.wanted).gradients,
                        result.begin());
    }
    return result;
  }
};

void check_arguments(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                     const at::Tensor& bias, const CrossEntropyOptions& options) {
  TORCH_CHECK_VALUE(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                    "label_smoothing must be from 0 to 1, but got ", options.label_smoothing);
  TORCH_CHECK_VALUE(input.dim() >= 1 && weight.dim() == 2 && weight.numel() > 0 &&
                        weight.size(1) == input.size(-1),
                    "the weight must be classes x features for an input of shape ", input.sizes(),
                    ", but has shape ", weight.sizes());
  TORCH_CHECK_VALUE(!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1),
                    "the bias must have one value for each of ", weight.size(0),
                    " classes, but has shape ", bias.sizes());
  TORCH_CHECK_VALUE(target.sizes() == input.sizes().slice(0, input.dim() - 1),
                    "the target must have one class for each row of an input of shape ",
                    input.sizes(), ", but has shape ", target.sizes());
  TORCH_CHECK_TYPE(target.scalar_type() == at::kLong, "the target must hold int64 classes, but is ",
                   target.scalar_type());
  TORCH_CHECK_TYPE(input.is_floating_point() && input.scalar_type() == weight.scalar_type(),
                   "the input and the weight must have one floating-point type, but are ",
                   input.scalar_type(), " and ", weight.scalar_type());
}

}  // namespace
}  // namespace ops

namespace {

/// A trace would keep the chunks and the ignored rows of its example, and miss the kernels.
at::Tensor of_whole_logits(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const at::Tensor& bias,
                           const CrossEntropyOptions& options) {
  const at::Tensor logits = widened(at::linear(input, weight, bias)).unsqueeze(0).flatten(0, -2);
  const at::Reduction::Reduction reduction = options.reduction == "mean"  ? at::Reduction::Mean
                                             : options.reduction == "sum" ? at::Reduction::Sum
                                                                          : at::Reduction::None;
  const at::Tensor loss = at::cross_entropy_loss(logits, target.flatten(), {}, reduction,
                                                 options.ignore_index, options.label_smoothing);
  return reduction == at::Reduction::None ? loss.view_as(target) : loss;
}

at::Tensor of_whole_weight(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const at::Tensor& bias,
                           const CrossEntropyOptions& options) {
  if (const auto type = runtime::autocast_type(input.device().type())) {
    const runtime::Autocast off(input.device().type(), std::nullopt);
    const auto cast = [&](const at::Tensor& tensor) {
      const bool eligible =
          tensor.defined() && (tensor.scalar_type() == at::kFloat || is_half(tensor));
      return eligible ? tensor.to(*type) : tensor;
    };
    return of_whole_weight(cast(input), cast(weight), target, cast(bias), options);
  }
  one_of({"mean", "sum", "none"}).check("reduction", options.reduction);
  if (runtime::is_traced()) return of_whole_logits(input, weight, target, bias, options);
  ops::check_arguments(input, weight, target, bias, options);
  at::Tensor rows = input.reshape({-1, input.size(-1)});
  at::Tensor targets = target.reshape({-1});
  const at::Tensor counted = (targets != options.ignore_index).nonzero().squeeze(1);
  if (counted.numel() < targets.numel()) {
    rows = rows.index_select(0, counted);
    targets = targets.index_select(0, counted);
  }

  const bool summed = options.reduction != "none";
  at::Tensor loss;
  if (counted.numel() == 0) {
    loss = at::linear(rows, weight, bias).sum(1);  // Empty, but joined to the graph.
    if (summed) loss = loss.sum();
  } else {
    for (const auto extreme : {targets.min().item<int64_t>(), targets.max().item<int64_t>()}) {
      TORCH_CHECK_INDEX(extreme >= 0 && extreme < weight.size(0), "target ", extreme,
                        " is out of range for ", weight.size(0), " classes");
    }
    const auto wants = [](const at::Tensor& tensor) {
      return c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
    };
    loss = ops::LinearCrossEntropy::apply(
        rows, weight, bias.defined() ? std::optional(bias) : std::nullopt, targets,
        ops::LinearCrossEntropy::Facts{
            options.label_smoothing, summed, {wants(rows), wants(weight), wants(bias)}});
  }
  if (!summed)
    return loss.new_zeros({target.numel()}).index_copy(0, counted, loss).view(target.sizes());
  return options.reduction == "mean" ? loss / counted.numel() : loss;
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target, const at::Tensor& bias,
                                const CrossEntropyOptions& options) {
  // It takes an op to get the whole of a weight that is split over ranks.
  return of_whole_weight(input, weight.alias(), target, bias.defined() ? bias.alias() : bias,
                         options);
}

}  // namespace stoker
