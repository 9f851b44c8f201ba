#include "stoker/ops/chunked_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "stoker/core/tensors.h"
#include "stoker/kernels/job.h"
#include "stoker/ops/online_softmax.h"

namespace stoker::ops {
namespace {

/// With what the matmuls and the rows' totals take, this stays within 64 MiB.
constexpr int64_t kScratchBytes = int64_t{54} << 20;

/// A matmul takes as long to go through the weight as to multiply about this many rows by it.
constexpr int64_t kRowsPerReadOfWeight = 32;

/// The fewest equal parts of at most `most`.
int64_t even_part(int64_t size, int64_t most) {
  return kernels::divide_up(size, kernels::divide_up(size, most));
}

/// A tile of the weight may be cast, so it is kept to about 4 million elements. An odd multiple of
/// 64 suits the matmul's tiles, and spreads the rows over the cache sets.
int64_t classes_per_tile(const Head& head) {
  const int64_t most = std::clamp<int64_t>((int64_t{4} << 20) / head.features(), 256, 8192);
  return std::min(head.classes(), kernels::round_up(even_part(head.classes(), most), 64) | 64);
}

}  // namespace

struct ChunkedLoss::Chunk {
  int64_t height() const { return rows.size(0); }

  /// A tile at the start of flat `memory`.
  LogitTile tile_in(const at::Tensor& memory, int64_t first, int64_t width) const {
    return {memory.narrow(0, 0, height() * width).view({height(), width}), first};
  }

  at::Tensor rows;
  at::Tensor input;
  Labels labels;
};

ChunkedLoss::ChunkedLoss(Head head, at::Tensor rows, Labels labels, bool trains_weight)
    : head_(std::move(head)),
      rows_(std::move(rows)),
      labels_(std::move(labels)),
      trains_weight_(trains_weight),
      wide_(c10::promoteTypes(head_.input.scalar_type(), at::kFloat)),
      width_(classes_per_tile(head_)) {}

int64_t ChunkedLoss::bytes_for(int64_t height, int64_t kept_classes) const {
  const int64_t logit_bytes = head_.input.element_size();
  const auto sum_bytes = static_cast<int64_t>(c10::elementSize(wide_));
  int64_t per_row = kept_classes * logit_bytes + head_.features() * (logit_bytes + 2 * sum_bytes);
  if (logit_bytes < sum_bytes || !has_softmax_kernel(head_.input)) per_row += width_ * sum_bytes;
  // A tile of the weight may have fp32 sums of its gradient, and a cast or a 16-bit result.
  const int64_t per_weight = (is_half(head_.weight) ? sum_bytes : 0) +
                             (logit_bytes < sum_bytes && !head_.has_kernel() ? logit_bytes : 0);
  return height * per_row + width_ * head_.features() * per_weight;
}

int64_t ChunkedLoss::rows_that_fit(int64_t kept_classes) const {
  const int64_t fixed = bytes_for(0, kept_classes);
  return std::max<int64_t>((kScratchBytes - fixed) / (bytes_for(1, kept_classes) - fixed), 1);
}

int64_t ChunkedLoss::max_rows(int64_t kept_classes) const {
  // With more, a CPU would spend longer on fetching the logits than the weight.
  const int64_t useful = std::clamp<int64_t>(head_.features(), 128, 1024);
  return rows_.is_cpu() ? std::min(rows_that_fit(kept_classes), useful)
                        : rows_that_fit(kept_classes);
}

/// Their logits lie in the weight's gradient before that is written, but for the last two tiles.
int64_t ChunkedLoss::max_rows_within_gradient() const {
  const int64_t room = head_.features() * head_.weight.element_size() / head_.input.element_size();
  return trains_weight_ ? std::min(room, rows_that_fit(2 * width_)) : 0;
}

int64_t ChunkedLoss::rows_of_first_chunk() const {
  return std::max(std::min(rows_.size(0), max_rows_within_gradient()),
                  even_part(rows_.size(0), max_rows(head_.classes())));
}

int64_t ChunkedLoss::max_bytes(int64_t rows, bool may_keep_whole_rows) const {
  const auto bytes = [&](int64_t most, int64_t kept) {
    return bytes_for(std::min(rows, most), kept);
  };
  const int64_t of_tile = bytes(max_rows(width_), width_);
  if (!may_keep_whole_rows) return of_tile;
  return std::max({of_tile, bytes(max_rows_within_gradient(), 2 * width_),
                   bytes(max_rows(head_.classes()), head_.classes())});
}

bool ChunkedLoss::suits_whole_rows() const {
  const int64_t later_rows = rows_.size(0) - rows_of_first_chunk();
  if (later_rows == 0) return true;
  if (is_half(head_.weight)) return false;  // Its gradient would be rounded at each chunk.
  // Three matmuls for each further chunk, against a fourth for all rows.
  const int64_t chunks = kernels::divide_up(later_rows, rows_that_fit(head_.classes()));
  return 3 * chunks * kRowsPerReadOfWeight <= rows_.size(0);
}

ChunkedLoss::Chunk ChunkedLoss::chunk_at(int64_t top, int64_t height) const {
  const at::Tensor rows = rows_.slice(0, top, top + height);
  Labels labels = labels_;
  labels.targets = labels_.targets.slice(0, top, top + height);
  return {rows, head_.input.index_select(0, rows), labels};
}

at::Tensor ChunkedLoss::slice_of(const at::Tensor& by_class, int64_t first) const {
  return by_class.slice(0, first, first + width_);
}

at::Tensor ChunkedLoss::whole_rows(const Chunk& chunk, const at::Tensor& upstream,
                                   const HeadGradients& gradients, bool is_first) const {
  const auto& [dx, dw, db] = gradients;
  const int64_t classes = head_.classes();
  OnlineSoftmax softmax(chunk.labels);
  std::vector<LogitTile> tiles;
  for (int64_t first = 0; first < classes; first += width_) {
    const int64_t width = std::min(width_, classes - first);
    // The next tile's part of the gradient is written only once this tile has been used.
    at::Tensor memory;
    if (is_first && dw.defined()) memory = slice_of(dw, first + width_).flatten();
    const int64_t size = chunk.height() * width;
    memory = memory.defined() &&
                     std::cmp_greater_equal(memory.nbytes(), size * chunk.input.element_size())
                 ? memory.view(chunk.input.scalar_type())
                 : chunk.input.new_empty({size});
    const LogitTile tile = chunk.tile_in(memory, first, width);
    head_.logits_into(tile.values, chunk.input, first);
    softmax.add(tile);
    if (dw.defined() || db.defined()) tiles.push_back(tile);
  }
  at::Tensor totals = softmax.totals();
  if (tiles.empty()) return totals;

  const at::Tensor slopes = slopes_from(totals, chunk.labels, classes, upstream);
  const at::Tensor sums = chunk.input.new_empty(chunk.input.sizes(), wide_);
  for (const LogitTile& tile : tiles) {
    apply_slopes(tile, chunk.labels, slopes);
    const auto& [gradient, first] = tile;
    if (dx.defined()) head_matmul(sums, gradient, slice_of(head_.weight, first), first > 0);
    if (dw.defined()) head_matmul(slice_of(dw, first), gradient.t(), chunk.input, !is_first);
    if (db.defined()) slice_of(db, first).add_(gradient.sum(0, false, wide_));
  }
  if (dx.defined()) dx.index_copy_(0, chunk.rows, sums);
  return totals;
}

at::Tensor ChunkedLoss::by_whole_rows(const at::Tensor& upstream,
                                      const HeadGradients& gradients) const {
  int64_t top = rows_of_first_chunk();
  std::vector totals{whole_rows(chunk_at(0, top), upstream, gradients, /*is_first=*/true)};
  while (top < rows_.size(0)) {
    const int64_t height = even_part(rows_.size(0) - top, max_rows(head_.classes()));
    totals.push_back(whole_rows(chunk_at(top, height), upstream, gradients, /*is_first=*/false));
    top += height;
  }
  return at::cat(totals);
}

at::Tensor ChunkedLoss::weighted_sum_of_classes() const {
  const at::Tensor weights = labels_.class_weights.defined()
                                 ? labels_.class_weights
                                 : head_.input.new_ones({head_.classes()}, wide_);
  const at::Tensor sum = weights.new_zeros({head_.features()});
  for (int64_t first = 0; first < head_.classes(); first += width_) {
    sum.addmv_(slice_of(head_.weight, first).to(wide_).t(), slice_of(weights, first));
  }
  return sum;
}

at::Tensor ChunkedLoss::online(const at::Tensor& upstream, const at::Tensor& dx) const {
  const int64_t classes = head_.classes();
  const at::Tensor all_classes =
      dx.defined() && labels_.smoothing != 0 ? weighted_sum_of_classes() : at::Tensor();
  const int64_t height = even_part(rows_.size(0), max_rows(width_));
  const at::Tensor buffer = head_.input.new_empty({height * width_});
  std::vector<at::Tensor> totals;
  for (int64_t top = 0; top < rows_.size(0); top += height) {
    const Chunk chunk = chunk_at(top, height);
    OnlineSoftmax softmax(chunk.labels);
    // The rows of the weight by exp(logit - largest). The target's is left out, since its share is
    // the small difference p - 1 when the prediction is confident.
    const at::Tensor sums = chunk.input.new_empty(chunk.input.sizes(), wide_);
    const at::Tensor exps = sums.new_zeros({sums.size(0), 4});
    exps.select(1, 1).fill_(1);
    for (int64_t first = 0; first < classes; first += width_) {
      const LogitTile tile = chunk.tile_in(buffer, first, std::min(width_, classes - first));
      head_.logits_into(tile.values, chunk.input, first);
      softmax.add(tile);
      if (!dx.defined()) continue;
      const at::Tensor largest = softmax.largest();
      if (first > 0) sums.mul_((exps.select(1, 0) - largest).exp_().unsqueeze(1));
      exps.select(1, 0).copy_(largest);
      apply_slopes(tile, {chunk.labels.targets}, exps);
      head_matmul(sums, tile.values, slice_of(head_.weight, first), first > 0);
    }
    totals.push_back(softmax.totals());
    if (!dx.defined()) continue;

    const at::Tensor slopes = slopes_from(totals.back(), chunk.labels, classes, upstream);
    const at::Tensor on_each = slopes.select(1, 2);
    const at::Tensor on_target =
        slopes.select(1, 3) + on_each * target_weights(chunk.labels, wide_);
    const at::Tensor of_targets = head_.weight.index_select(0, chunk.labels.targets.clamp_min(0));
    sums.mul_(slopes.narrow(1, 1, 1)).addcmul_(of_targets, on_target.unsqueeze(1));
    if (all_classes.defined()) sums.addcmul_(on_each.unsqueeze(1), all_classes, -1);
    dx.index_copy_(0, chunk.rows, sums);
  }
  return at::cat(totals);
}

void ChunkedLoss::by_classes(const at::Tensor& totals, const at::Tensor& upstream,
                             const HeadGradients& gradients) const {
  const auto& [dx, dw, db] = gradients;
  const int64_t classes = head_.classes();
  const at::Tensor slopes = slopes_from(totals, labels_, classes, upstream);
  const int64_t height = even_part(rows_.size(0), max_rows(width_));
  const at::Tensor buffer = head_.input.new_empty({height * width_});
  for (int64_t first = 0; first < classes; first += width_) {
    const at::Tensor part = dw.defined() ? slice_of(dw, first) : dw;
    const at::Tensor sums =
        dw.defined() && is_half(dw) ? part.new_empty(part.sizes(), wide_) : part;
    for (int64_t top = 0; top < rows_.size(0); top += height) {
      const Chunk chunk = chunk_at(top, height);
      const LogitTile tile = chunk.tile_in(buffer, first, std::min(width_, classes - first));
      head_.logits_into(tile.values, chunk.input, first);
      apply_slopes(tile, chunk.labels, slopes.slice(0, top, top + height));
      if (dw.defined()) head_matmul(sums, tile.values.t(), chunk.input, top > 0);
      if (db.defined()) slice_of(db, first).add_(tile.values.sum(0, false, wide_));
    }
    if (!sums.is_same(part)) part.copy_(sums);
  }
}

}  // namespace stoker::ops
