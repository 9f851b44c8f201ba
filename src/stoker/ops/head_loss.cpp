#include "stoker/ops/head_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/graph.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/counted_labels.h"
#include "stoker/ops/head_problem.h"
#include "stoker/ops/online_softmax.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::ops {
namespace {

thread_local bool are_losses_worst_case = false;

/// Whether a gradient must come from differentiable, out-of-place ops.
bool is_transformed(const at::Tensor& upstream) {
  return c10::GradMode::is_enabled() || upstream.key_set().has_any(at::kTensorSubclassLike) ||
         upstream._fw_grad(/*level=*/0).defined();
}

/// Where a forward pass may keep the gradients for backward; null if it may not. A loop of losses
/// would keep a weight's for each, so only one may be larger than the logits that it replaces.
std::shared_ptr<HeadGradients> room_for_gradients(const Head& head) {
  thread_local std::weak_ptr<HeadGradients> large;
  auto room = std::make_shared<HeadGradients>();
  if (head.input.size(0) >= head.features()) return room;
  if (const auto taken = large.lock(); taken && taken->dw.defined()) return nullptr;
  large = room;
  return room;
}

/// Whether the gradients are made together with the losses, from three matmuls in all.
bool keeps_whole_rows(const HeadProblem& problem, WantedOfHead wanted, int64_t reduction) {
  // In fp16, the logits' gradient would vanish without the loss scale that backward brings.
  if (reduction == at::Reduction::None || problem.head.input.scalar_type() == at::kHalf ||
      !problem.computes_any()) {
    return false;
  }
  if (problem.schedule.is_by_gpu_kernel) return wanted.dx || wanted.dw || wanted.db;
  return (wanted.dw || wanted.db) && problem.chunked(wanted.dw).suits_whole_rows();
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  /// A checkpoint must find the saved tensors of the same shapes in each pass, so those that depend
  /// on which rows are computed are here.
  struct Info {
    HeadLossOptions options;
    double smoothing;
    at::ScalarType logit_type;
    HeadSchedule schedule;
    WaitPermit permit;
    WantedOfHead wanted;
    bool keeps_whole_rows = false;
    std::shared_ptr<HeadGradients> early;
    at::Tensor totals;
  };

  /// The gradients are known up to a factor, so they are made here, while their logits exist. Any
  /// that are left for backward cost a fourth matmul.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*logits*/,
                            const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const HeadProblem& problem,
                            Info info) {
    const auto& [head, rows, labels, schedule] = problem;
    const int64_t reduction = info.options.reduction;
    const WantedOfHead wanted{input.requires_grad(), weight.requires_grad(),
                              bias && bias->requires_grad()};
    const Labels computed = problem.computed_labels();
    const at::Tensor divisor = reduction == at::Reduction::Mean
                                   ? target_weights(computed, problem.wide()).sum()
                                   : head.input.new_ones({}, problem.wide());
    info.wanted = wanted;
    info.keeps_whole_rows = keeps_whole_rows(problem, wanted, reduction);
    if (info.keeps_whole_rows) info.early = room_for_gradients(head);

    at::Tensor losses = divisor.new_empty({0});
    at::Tensor dx;
    if (info.early) {
      *info.early = problem.gradients(wanted, [&](const HeadGradients& gradients) {
        losses = problem.by_whole_rows(wanted.dw, divisor.reciprocal(), gradients);
      });
    } else if (schedule.is_by_gpu_kernel) {
      problem.gradients({}, [&](const HeadGradients& none) {
        losses = problem.by_whole_rows(wanted.dw, {}, none);
      });
    } else if (info.keeps_whole_rows) {
      losses = problem.by_whole_rows(wanted.dw, divisor.reciprocal(), {});
    } else {
      const auto online = [&](const HeadGradients& gradients) {
        info.totals = problem.chunked(wanted.dw).online(divisor.reciprocal(), gradients.dx);
        losses = losses_from(info.totals, computed, head.classes());
      };
      dx = problem.gradients({.dx = wanted.dx}, online).dx;
    }
    context->save_for_backward({head.input, head.weight, head.bias, rows, labels.targets,
                                labels.class_weights, divisor, dx});
    SavedInfo<Info>::write(context, std::move(info));
    const int64_t skipped = rows.numel() - schedule.places.numel();
    runtime::count_work(
        runtime::Work::ignored_logits,
        static_cast<double>(skipped * head.weight.numel()) * (1 + int{wanted.dx} + int{wanted.dw}));

    if (reduction != at::Reduction::None) return losses.sum().div_(divisor);
    return losses.new_zeros({rows.numel()}).index_copy_(0, schedule.places, losses);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const dispatch::NoAutocastGuard no_autocast;
    const Info& info = SavedInfo<Info>::read(context);
    info.permit.release();
    const variable_list saved = context->get_saved_variables();
    const HeadProblem problem{{saved[0], saved[1], saved[2]},
                              saved[3],
                              {saved[4], saved[5], -1, info.smoothing},
                              info.schedule};
    const at::Tensor& upstream = gradients[0];
    const at::Tensor& divisor = saved[6];
    HeadGradients made = info.early ? std::exchange(*info.early, {}) : HeadGradients();
    if (is_transformed(upstream) ||
        is_gradient_observed(torch::autograd::get_current_node()->next_edge(0))) {
      made = {};
      return {logit_gradient(problem, info, upstream / divisor), {}, {}, {}, {}, {}};
    }

    const auto by_whole_rows = [&](const at::Tensor& factor) {
      return problem.gradients(info.wanted, [&](const HeadGradients& each) {
        problem.by_whole_rows(info.wanted.dw, factor, each);
      });
    };
    if (info.keeps_whole_rows) {
      // The same arithmetic, whether or not the forward pass had room.
      if (!made.dx.defined() && !made.dw.defined() && !made.db.defined())
        made = by_whole_rows(divisor.reciprocal());
      for (const at::Tensor& gradient : {made.dx, made.dw, made.db}) scale(gradient, upstream);
    } else if (info.schedule.is_by_gpu_kernel) {
      made = by_whole_rows(of_computed_rows(problem, upstream) / divisor);
    } else {
      const at::Tensor computed = of_computed_rows(problem, upstream);
      const WantedOfHead wanted{.dw = context->needs_input_grad(2),
                                .db = info.wanted.db && context->needs_input_grad(3)};
      if (wanted.dw || wanted.db) {
        made = problem.gradients(wanted, [&](const HeadGradients& each) {
          problem.chunked(wanted.dw).by_classes(info.totals, computed / divisor, each);
        });
      }
      if (context->needs_input_grad(1)) {
        made.dx = dispatch::backward_keeps_graph() ? saved[7].clone() : saved[7];
        scale(made.dx,
              upstream.dim() > 0 ? problem.spread(computed, problem.computed_rows()) : upstream);
      }
    }
    if (made.db.defined()) made.db = made.db.view(problem.head.bias.sizes());
    return {{}, made.dx, made.dw, made.db, {}, {}};
  }

  /// `upstream` is one number, or one for each row.
  static at::Tensor of_computed_rows(const HeadProblem& problem, const at::Tensor& upstream) {
    if (upstream.dim() == 0) return upstream;
    return upstream.index_select(0, problem.schedule.places)
        .masked_fill_(problem.computed_labels().targets < 0, 0);
  }

  static void scale(const at::Tensor& gradient, const at::Tensor& factor) {
    const bool is_one = factor.is_cpu() && factor.numel() == 1 && factor.item<double>() == 1;
    if (gradient.defined() && !is_one) gradient.mul_(factor);
  }

  /// The whole gradient of what the loss was given.
  static at::Tensor logit_gradient(const HeadProblem& problem, const Info& info,
                                   const at::Tensor& upstream) {
    const auto& [head, rows, labels, schedule] = problem;
    const at::Tensor per_row = upstream.expand({rows.numel()});
    if (info.options.is_of_log_softmax) {
      const at::Tensor shares =
          at::where(labels.targets < 0, 0, -per_row * target_weights(labels, problem.wide()));
      return shares.new_zeros({rows.numel(), head.classes()})
          .scatter(1, labels.targets.clamp_min(0).unsqueeze(1), shares.unsqueeze(1));
    }
    LogitTile logits{head.input.new_empty({rows.numel(), head.classes()})};
    if (rows.numel() > 0) {
      const c10::NoGradGuard no_grad;
      head.logits_into(logits.values, head.input.index_select(0, rows));
    }
    logits.values = logits.values.to(info.logit_type);
    if (is_transformed(upstream)) {
      return logit_gradients_by_torch(widened(as_input(logits.values, 0)), labels, per_row);
    }
    OnlineSoftmax softmax(labels);
    softmax.add(logits);
    apply_slopes(logits, labels, slopes_from(softmax.totals(), labels, head.classes(), per_row));
    return logits.values;
  }
};

/// Stands for an operand as it was when the head took it, whatever has become of it since.
at::Tensor operand_at(const torch::autograd::Edge& edge, const at::Tensor& like) {
  at::Tensor operand = like.new_empty({0});
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(operand, edge);
  return operand;
}

}  // namespace

WorstCaseHeadLossGuard::WorstCaseHeadLossGuard()
    : outer_(std::exchange(are_losses_worst_case, true)) {}

WorstCaseHeadLossGuard::~WorstCaseHeadLossGuard() { are_losses_worst_case = outer_; }

at::Tensor head_loss(const at::Tensor& logits, const Head& head, const at::Tensor& rows,
                     const Labels& labels, const HeadLossOptions& options) {
  const dispatch::NoAutocastGuard no_autocast;
  const at::Tensor targets = labels.targets.flatten();
  const at::Tensor is_ignored = targets == labels.ignore_index;
  if (!rows.is_cpu()) {
    at::_assert_async((is_ignored | ((targets >= 0) & (targets < head.classes()))).all(),
                      "cross_entropy: a target is out of range");
  }
  HeadProblem problem{head, rows, labels};
  problem.labels.targets = targets.masked_fill(is_ignored, -1);
  problem.labels.ignore_index = -1;
  if (labels.class_weights.defined()) {
    problem.labels.class_weights = labels.class_weights.to(problem.wide()).contiguous();
  }

  // To leave the ignored rows out, the host must learn from a GPU how many there are.
  const bool is_by_gpu_kernel = !rows.is_cpu() && runtime::is_plain_gpu(head.input) &&
                                GpuChunkedLoss::runs_on(rows.device(), head.input.scalar_type());
  const bool may_wait = is_by_gpu_kernel && !runtime::is_capturing(rows.device());
  const WaitPermit permit = may_wait ? WaitPermit::try_to_take() : WaitPermit();
  const at::Tensor counts = problem.labels.targets >= 0;
  const at::Tensor places =
      rows.is_cpu() ? counts.nonzero().squeeze(1)
      : permit ? counts.nonzero_static(count_on_host(problem.labels, labels.targets)).squeeze(1)
               : at::arange(counts.numel(), rows.options());
  problem.schedule = {places, is_by_gpu_kernel, are_losses_worst_case};

  const auto [to_input, to_weight, to_bias] =
      edges_of_operands(c10::GradMode::is_enabled() ? torch::autograd::impl::gradient_edge(logits)
                                                    : torch::autograd::Edge());
  return LinearCrossEntropy::apply(
      logits, operand_at(to_input, head.input), operand_at(to_weight, head.input),
      head.bias.defined() ? std::optional(operand_at(to_bias, head.input)) : std::nullopt, problem,
      LinearCrossEntropy::Info{options, labels.smoothing, logits.scalar_type(), problem.schedule,
                               permit});
}

}  // namespace stoker::ops
