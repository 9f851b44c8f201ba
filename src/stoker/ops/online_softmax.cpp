#include "stoker/ops/online_softmax.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <limits>

#include "stoker/kernels/softmax.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

/// Enough tasks that the threads finish together. The shape alone decides, and so the bits.
int64_t segments_of(const at::Tensor& logits) {
  constexpr int64_t kTasks = 256;
  constexpr int64_t kShortest = 256;
  return std::min(kernels::divide_up(kTasks, logits.size(0)),
                  kernels::divide_up(logits.size(1), kShortest));
}

at::Tensor totals_of_nothing(const at::Tensor& logits, int64_t segments) {
  const at::ScalarType wide = c10::promoteTypes(logits.scalar_type(), at::kFloat);
  at::Tensor totals = logits.new_zeros({logits.size(0), segments, 4}, wide);
  totals.select(2, 0).fill_(wide == at::kDouble ? std::numeric_limits<double>::lowest()
                                                : std::numeric_limits<float>::lowest());
  return totals;
}

kernels::LogitBlock for_kernel(const LogitTile& tile, const Labels& labels, int64_t segments) {
  return {.rows = tile.values.size(0),
          .first = tile.first,
          .width = tile.values.size(1),
          .segments = segments,
          .logits = runtime::mutable_array_of(tile.values),
          .targets = labels.targets.const_data_ptr<int64_t>(),
          .class_weights = floats(labels.class_weights)};
}

void fold_by_kernel(Isa isa, const LogitTile& tile, const Labels& labels,
                    const at::Tensor& totals) {
  kernels::run(isa,
               kernels::FoldLogits{for_kernel(tile, labels, totals.size(1)), labels.smoothing != 0,
                                   static_cast<kernels::LogitTotals*>(totals.mutable_data_ptr())});
}

void slopes_by_kernel(Isa isa, const LogitTile& tile, const Labels& labels,
                      const at::Tensor& slopes) {
  kernels::run(
      isa, kernels::LogitSlopes{for_kernel(tile, labels, segments_of(tile.values)),
                                static_cast<const kernels::RowSlope*>(slopes.const_data_ptr())});
}

/// Where each row's target is in a tile, as columns.
struct TargetsInTile {
  TargetsInTile(const LogitTile& tile, const Labels& labels) {
    const at::Tensor offsets = (labels.targets - tile.first).unsqueeze(1);
    places = offsets.clamp(0, tile.values.size(1) - 1);
    are_inside = places == offsets;
  }

  at::Tensor places, are_inside;
};

at::Tensor class_weights_in(const LogitTile& tile, const Labels& labels) {
  return labels.class_weights.narrow(0, tile.first, tile.values.size(1));
}

void fold_by_torch(const LogitTile& tile, const Labels& labels, const at::Tensor& totals) {
  const at::Tensor& logits = tile.values;
  const at::ScalarType wide = totals.scalar_type();
  const auto column = [&](int index) { return totals.select(2, index); };
  const at::Tensor top = at::maximum(column(0), logits.amax(1, /*keepdim=*/true));
  column(1).mul_((column(0) - top).exp_()).add_((logits - top).exp_().sum(1, /*keepdim=*/true));
  column(0).copy_(top);
  const TargetsInTile targets(tile, labels);
  column(2).add_(at::where(targets.are_inside, logits.gather(1, targets.places), 0));
  if (labels.smoothing == 0) return;
  const at::Tensor terms =
      labels.class_weights.defined() ? logits * class_weights_in(tile, labels) : logits;
  column(3).add_(terms.sum(1, /*keepdim=*/true, wide));
}

void slopes_by_torch(const LogitTile& tile, const Labels& labels, const at::Tensor& slopes) {
  const auto column = [&](int index) { return slopes.narrow(1, index, 1); };
  const at::Tensor gradient = tile.values.to(slopes.scalar_type());
  gradient.sub_(column(0)).exp_().mul_(column(1));
  if (labels.smoothing != 0) {
    labels.class_weights.defined()
        ? gradient.addcmul_(column(2), class_weights_in(tile, labels), -1)
        : gradient.sub_(column(2));
  }
  const TargetsInTile targets(tile, labels);
  gradient.scatter_(1, targets.places,
                    at::where(targets.are_inside, column(3), gradient.gather(1, targets.places)));
  tile.values.copy_(gradient);
}

bool online_softmax_agrees(Isa isa) {
  const Labels labels{at::arange(-1, 49, 10, at::kLong), runtime::sample({42}, 1) + 2, -1, 0.25};
  const at::Tensor slopes = runtime::sample({5, 4}, 2);
  const LogitTile ours{runtime::sample({5, 37}) * 4, 5};
  const LogitTile torchs{ours.values.clone(), 5};
  const at::Tensor our_totals = totals_of_nothing(ours.values, 1);
  const at::Tensor torch_totals = our_totals.clone();
  fold_by_kernel(isa, ours, labels, our_totals);
  fold_by_torch(torchs, labels, torch_totals);
  slopes_by_kernel(isa, ours, labels, slopes);
  slopes_by_torch(torchs, labels, slopes);
  return runtime::nearly_equal(our_totals, torch_totals) &&
         runtime::nearly_equal(ours.values, torchs.values);
}

constinit const runtime::KernelChoice kOnlineSoftmaxChoice("online softmax",
                                                           &online_softmax_agrees);

std::optional<Isa> online_softmax_isa(const at::Tensor& logits) {
  return is_plain_float_or_half(logits) ? kOnlineSoftmaxChoice.get() : std::nullopt;
}

/// Each of the four, for all rows.
struct TotalsByRow {
  explicit TotalsByRow(const at::Tensor& totals)
      : largest(totals.select(-1, 0)),
        exp_sum(totals.select(-1, 1)),
        target(totals.select(-1, 2)),
        weighted(totals.select(-1, 3)) {}

  /// The largest logit and the logarithm stay apart, as their sum would round badly.
  at::Tensor target_log_p() const { return target - largest - exp_sum.log(); }

  at::Tensor largest, exp_sum, target, weighted;
};

at::Tensor weight_of_all_classes(const Labels& labels, int64_t classes, const at::Tensor& like) {
  return labels.class_weights.defined() ? labels.class_weights.sum() : like.new_full({}, classes);
}

}  // namespace

bool has_softmax_kernel(const at::Tensor& like) { return online_softmax_isa(like).has_value(); }

void OnlineSoftmax::add(const LogitTile& tile) {
  const std::optional<Isa> isa = online_softmax_isa(tile.values);
  if (!segments_.defined()) {
    segments_ = totals_of_nothing(tile.values, isa ? segments_of(tile.values) : 1);
  }
  isa ? fold_by_kernel(*isa, tile, labels_, segments_) : fold_by_torch(tile, labels_, segments_);
}

at::Tensor OnlineSoftmax::largest() const { return segments_.select(2, 0).amax(1); }

at::Tensor OnlineSoftmax::totals() const {
  const TotalsByRow parts(segments_);
  const at::Tensor top = largest();
  return at::stack({top, (parts.exp_sum * (parts.largest - top.unsqueeze(1)).exp()).sum(1),
                    parts.target.sum(1), parts.weighted.sum(1)},
                   1);
}

at::Tensor target_weights(const Labels& labels, at::ScalarType type) {
  const at::Tensor counts = labels.targets >= 0;
  if (!labels.class_weights.defined()) return counts.to(type);
  return at::where(counts, labels.class_weights.index_select(0, labels.targets.clamp_min(0)), 0);
}

at::Tensor losses_from(const at::Tensor& totals, const Labels& labels, int64_t classes) {
  const TotalsByRow rows(totals);
  at::Tensor losses =
      target_weights(labels, totals.scalar_type()) * rows.target_log_p() * (labels.smoothing - 1);
  if (labels.smoothing != 0) {
    const at::Tensor all = weight_of_all_classes(labels, classes, totals);
    losses += (all * rows.largest - rows.weighted + all * rows.exp_sum.log()) *
              (labels.smoothing / static_cast<double>(classes));
  }
  return losses.masked_fill_(labels.targets < 0, 0);
}

at::Tensor slopes_from(const at::Tensor& totals, const Labels& labels, int64_t classes,
                       const at::Tensor& upstream) {
  const TotalsByRow rows(totals);
  const at::Tensor is_ignored = labels.targets < 0;
  const at::Tensor share = at::where(is_ignored, 0, upstream.to(totals.scalar_type()));
  const at::Tensor weights = target_weights(labels, totals.scalar_type());
  const at::Tensor on_target = share * weights * (1 - labels.smoothing);
  const at::Tensor on_each = share * (labels.smoothing / static_cast<double>(classes));
  const at::Tensor on_all = on_each * weight_of_all_classes(labels, classes, totals);
  const at::Tensor log_p = rows.target_log_p().masked_fill_(is_ignored, 0);
  // expm1 keeps the digits of p - 1 when the prediction is confident.
  return at::stack({rows.largest, (on_target + on_all) / rows.exp_sum, on_each,
                    on_target * log_p.expm1() + on_all * log_p.exp() - on_each * weights},
                   1);
}

void apply_slopes(const LogitTile& tile, const Labels& labels, const at::Tensor& slopes) {
  const std::optional<Isa> isa = online_softmax_isa(tile.values);
  isa ? slopes_by_kernel(*isa, tile, labels, slopes) : slopes_by_torch(tile, labels, slopes);
}

}  // namespace stoker::ops
