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
#include "stoker/ops/chunked_loss.h"
#include "stoker/ops/online_softmax.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::ops {
namespace {

thread_local bool are_losses_worst_case = false;

/// The places of the rows to compute. To leave the ignored ones out, the host must wait for a GPU,
/// which pays only if the matmuls take milliseconds.
at::Tensor places_to_compute(const Head& head, const at::Tensor& targets) {
  constexpr int64_t kWorthAWait = int64_t{1} << 37;
  return targets.is_cpu() || targets.numel() * head.weight.numel() >= kWorthAWait
             ? (targets >= 0).nonzero().squeeze(1)
             : at::arange(targets.numel(), targets.options());
}

/// Zero, or NaN where a value along `dim` is not finite. torch multiplies even a row that does not
/// count by its zero gradient, and an update is skipped on the strength of that.
at::Tensor times_zero(const at::Tensor& input, int64_t dim, at::ScalarType type) {
  return (input.amax(dim) * 0 + input.amin(dim) * 0).to(type);
}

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

/// Which of a head's gradients.
struct WantedOfHead {
  bool dx = false;
  bool dw = false;
  bool db = false;
};

struct HeadProblem {
  at::ScalarType wide() const { return c10::promoteTypes(head.input.scalar_type(), at::kFloat); }

  Labels computed_labels() const {
    return {labels.targets.index_select(0, places), labels.class_weights, -1, labels.smoothing};
  }

  ChunkedLoss chunked(bool trains_weight) const {
    return {head, rows.index_select(0, places), computed_labels(), trains_weight};
  }

  /// `fill(gradients)` runs the ChunkedLoss, if any row is computed.
  HeadGradients gradients(WantedOfHead wanted, const auto& fill) const {
    HeadGradients result;
    auto& [dx, dw, db] = result;
    if (wanted.dx || wanted.db) {
      const at::Tensor zeros = times_zero(head.input, 1, wide()).index_select(0, rows);
      if (wanted.dx) dx = spread(zeros, rows).expand(head.input.sizes()).contiguous();
      if (wanted.db) db = zeros.sum().expand({head.classes()}).contiguous();
    }
    if (wanted.dw) dw = head.input.new_empty(head.weight.sizes(), head.weight.scalar_type());
    if (is_worst_case) {
      const int64_t bytes = chunked(wanted.dw).max_bytes(rows.numel(), wanted.dw || wanted.db);
      const at::Tensor measured = rows.new_empty({bytes}, at::kByte);
    }
    if (places.numel() > 0) {
      fill(result);
    } else if (wanted.dw) {
      dw.zero_();
    }
    if (wanted.dw) dw[0].add_(times_zero(head.input, 0, dw.scalar_type()));
    return result;
  }

  /// A column with a value for each row of the input: zero but for the `chosen` ones.
  at::Tensor spread(const at::Tensor& values, const at::Tensor& chosen) const {
    return values.new_zeros({head.input.size(0)}).index_copy_(0, chosen, values).unsqueeze(1);
  }

  Head head;
  at::Tensor rows;
  Labels labels;
  at::Tensor places;  ///< Among `rows`, of those that are computed.
  bool is_worst_case = are_losses_worst_case;
};

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  struct Info {
    HeadLossOptions options;
    double smoothing;
    at::ScalarType logit_type;
    bool is_worst_case = are_losses_worst_case;
    WantedOfHead wanted;
    bool keeps_whole_rows = false;
    /// Not among the saved tensors, as a checkpoint must find those the same in each pass.
    std::shared_ptr<HeadGradients> early;
  };

  /// The gradients are known up to a factor, so they are made here, while their logits exist. Any
  /// that are left for backward cost a fourth matmul.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*logits*/,
                            const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const HeadProblem& problem,
                            Info info) {
    const auto& [head, rows, labels, places, is_worst_case] = problem;
    const int64_t reduction = info.options.reduction;
    const WantedOfHead wanted{input.requires_grad(), weight.requires_grad(),
                              bias && bias->requires_grad()};
    const Labels computed = problem.computed_labels();
    const at::Tensor divisor = reduction == at::Reduction::Mean
                                   ? target_weights(computed, problem.wide()).sum()
                                   : head.input.new_ones({}, problem.wide());
    const ChunkedLoss chunked = problem.chunked(wanted.dw);
    info.wanted = wanted;
    // In fp16, the logits' gradient would vanish without the loss scale that backward brings.
    info.keeps_whole_rows = (wanted.dw || wanted.db) && reduction != at::Reduction::None &&
                            head.input.scalar_type() != at::kHalf && places.numel() > 0 &&
                            chunked.suits_whole_rows();
    if (info.keeps_whole_rows) info.early = room_for_gradients(head);

    at::Tensor totals = divisor.new_empty({0, 4});
    at::Tensor dx;
    if (info.early) {
      *info.early = problem.gradients(wanted, [&](const HeadGradients& gradients) {
        totals = chunked.by_whole_rows(divisor.reciprocal(), gradients);
      });
    } else if (info.keeps_whole_rows) {
      totals = chunked.by_whole_rows(divisor.reciprocal(), {});
    } else {
      const auto online = [&](const HeadGradients& gradients) {
        totals = chunked.online(divisor.reciprocal(), gradients.dx);
      };
      dx = problem.gradients({.dx = wanted.dx}, online).dx;
    }
    context->save_for_backward({head.input, head.weight, head.bias, rows, labels.targets,
                                labels.class_weights, places, divisor, totals, dx});
    SavedInfo<Info>::write(context, std::move(info));
    runtime::count_work(runtime::Work::ignored_logits,
                        static_cast<double>((rows.numel() - places.numel()) * head.weight.numel()) *
                            (1 + int{wanted.dx} + int{wanted.dw}));

    const at::Tensor losses = losses_from(totals, computed, head.classes());
    if (reduction != at::Reduction::None) return losses.sum().div_(divisor);
    return losses.new_zeros({rows.numel()}).index_copy_(0, places, losses);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const dispatch::NoAutocastGuard no_autocast;
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const HeadProblem problem{{saved[0], saved[1], saved[2]},
                              saved[3],
                              {saved[4], saved[5], -1, info.smoothing},
                              saved[6],
                              info.is_worst_case};
    const at::Tensor& upstream = gradients[0];
    const at::Tensor& divisor = saved[7];
    HeadGradients made = info.early ? std::exchange(*info.early, {}) : HeadGradients();
    if (is_transformed(upstream) ||
        is_gradient_observed(torch::autograd::get_current_node()->next_edge(0))) {
      made = {};
      return {logit_gradient(problem, info, upstream / divisor), {}, {}, {}, {}, {}};
    }

    if (info.keeps_whole_rows) {
      // The same arithmetic, whether or not the forward pass had room.
      if (!made.dw.defined() && !made.db.defined()) {
        made = problem.gradients(info.wanted, [&](const HeadGradients& each) {
          problem.chunked(info.wanted.dw).by_whole_rows(divisor.reciprocal(), each);
        });
      }
      for (const at::Tensor& gradient : {made.dx, made.dw, made.db}) scale(gradient, upstream);
    } else {
      const bool is_by_row = info.options.reduction == at::Reduction::None;
      const at::Tensor computed = is_by_row
                                      ? upstream.index_select(0, problem.places)
                                            .masked_fill_(problem.computed_labels().targets < 0, 0)
                                      : upstream;
      const WantedOfHead wanted{.dw = context->needs_input_grad(2),
                                .db = info.wanted.db && context->needs_input_grad(3)};
      if (wanted.dw || wanted.db) {
        made = problem.gradients(wanted, [&](const HeadGradients& each) {
          problem.chunked(wanted.dw).by_classes(saved[8], computed / divisor, each);
        });
      }
      if (context->needs_input_grad(1)) {
        made.dx = dispatch::backward_keeps_graph() ? saved[9].clone() : saved[9];
        scale(made.dx, is_by_row
                           ? problem.spread(computed, problem.rows.index_select(0, problem.places))
                           : upstream);
      }
    }
    if (made.db.defined()) made.db = made.db.view(problem.head.bias.sizes());
    return {{}, made.dx, made.dw, made.db, {}, {}};
  }

  static void scale(const at::Tensor& gradient, const at::Tensor& factor) {
    const bool is_one = factor.is_cpu() && factor.numel() == 1 && factor.item<double>() == 1;
    if (gradient.defined() && !is_one) gradient.mul_(factor);
  }

  /// The whole gradient of what the loss was given.
  static at::Tensor logit_gradient(const HeadProblem& problem, const Info& info,
                                   const at::Tensor& upstream) {
    const auto& [head, rows, labels, places, is_worst_case] = problem;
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
  const at::Tensor is_ignored = labels.targets == labels.ignore_index;
  if (!rows.is_cpu()) {
    at::_assert_async(
        (is_ignored | ((labels.targets >= 0) & (labels.targets < head.classes()))).all(),
        "cross_entropy: a target is out of range");
  }
  HeadProblem problem{head, rows, labels};
  problem.labels.targets = labels.targets.masked_fill(is_ignored, -1);
  problem.labels.ignore_index = -1;
  if (labels.class_weights.defined()) {
    problem.labels.class_weights = labels.class_weights.to(problem.wide()).contiguous();
  }
  problem.places = places_to_compute(head, problem.labels.targets);

  const auto [to_input, to_weight, to_bias] =
      edges_of_operands(c10::GradMode::is_enabled() ? torch::autograd::impl::gradient_edge(logits)
                                                    : torch::autograd::Edge());
  return LinearCrossEntropy::apply(
      logits, operand_at(to_input, head.input), operand_at(to_weight, head.input),
      head.bias.defined() ? std::optional(operand_at(to_bias, head.input)) : std::nullopt, problem,
      LinearCrossEntropy::Info{options, labels.smoothing, logits.scalar_type()});
}

}  // namespace stoker::ops
