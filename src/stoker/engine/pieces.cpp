#include "stoker/engine/pieces.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "stoker/core/tensors.h"

namespace stoker::engine {
namespace {

/// One node of each piece's output.
struct Share {
  const Tree* node;
  int64_t rows;
  double weight;
};

using Shares = std::vector<Share>;

Tree join_nodes(const Shares& shares, bool is_sum);

at::Tensor join_tensors(const Shares& shares, bool is_sum) {
  std::vector<at::Tensor> parts;
  bool has_rows = true;
  bool has_one_shape = true;
  const at::Tensor& last = shares.back().node->tensor();
  for (const Share& share : shares) {
    const at::Tensor& part = parts.emplace_back(share.node->tensor());
    // Rows may have been flattened together with a sequence.
    has_rows = has_rows && part.dim() == last.dim() && part.dim() > 0 &&
               part.sizes().slice(1) == last.sizes().slice(1) && part.size(0) % share.rows == 0 &&
               part.size(0) * shares.back().rows == last.size(0) * share.rows;
    has_one_shape = has_one_shape && part.sizes() == last.sizes();
  }
  if (has_rows && !is_sum) return at::cat(parts);
  if (!has_one_shape) return last;
  at::Tensor total;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!is_sum && shares[i].weight == 0) continue;  // Its mean is NaN.
    const at::Tensor term = is_sum ? parts[i] : widened(parts[i]).mul(shares[i].weight);
    total = total.defined() ? total.add(term) : term;
  }
  return total.defined() ? total : last;
}

double join_numbers(const Shares& shares, bool is_sum) {
  double total = 0;
  bool are_equal = true;
  const double last = *shares.back().node->as<double>();
  for (const Share& share : shares) {
    const double value = *share.node->as<double>();
    are_equal = are_equal && value == last;
    if (is_sum || share.weight > 0) total += is_sum ? value : value * share.weight;
  }
  return are_equal && !is_sum ? last : total;
}

template <class Container>
Container join_containers(const Shares& shares, const auto& node_of) {
  Container joined = *shares.back().node->as<Container>();
  for (size_t i = 0; i < joined.size(); ++i) {
    Shares children = shares;
    for (Share& child : children) child.node = &node_of((*child.node->as<Container>())[i]);
    bool is_sum = false;
    if constexpr (std::is_same_v<Container, Tree::Dict>) is_sum = joined[i].first == "count";
    node_of(joined[i]) = join_nodes(children, is_sum);
  }
  return joined;
}

template <class Kind>
bool are_all(const Shares& shares) {
  return std::ranges::all_of(shares, [&](const Share& share) {
    const Kind* node = share.node->as<Kind>();
    const Kind* first = shares.front().node->as<Kind>();
    if constexpr (std::is_same_v<Kind, Tree::List> || std::is_same_v<Kind, Tree::Dict>) {
      return node && first && node->size() == first->size();
    }
    return node && first;
  });
}

/// Where the pieces' outputs differ in structure, the last one's stands.
Tree join_nodes(const Shares& shares, bool is_sum) {
  if (are_all<at::Tensor>(shares)) return join_tensors(shares, is_sum);
  if (are_all<double>(shares)) return join_numbers(shares, is_sum);
  if (are_all<Tree::List>(shares)) {
    return join_containers<Tree::List>(shares, [](auto& entry) -> auto& { return entry; });
  }
  if (are_all<Tree::Dict>(shares)) {
    return join_containers<Tree::Dict>(shares, [](auto& entry) -> auto& { return entry.second; });
  }
  return *shares.back().node;
}

}  // namespace

int64_t rows_of(const Tree& batch) { return static_cast<int64_t>(batch.leading_size()); }

Tree piece_of(const Tree& batch, int64_t first, int64_t count) {
  const int64_t rows = rows_of(batch);
  if (count >= rows) return batch;
  return batch.map([=](const at::Tensor& tensor) {
    return tensor.dim() > 0 && tensor.size(0) == rows ? tensor.slice(0, first, first + count)
                                                      : tensor;
  });
}

int64_t bytes_in(const Tree& batch) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : batch.tensors()) {
    const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
    bytes += values.numel() * values.element_size();
  }
  return bytes;
}

Outcome join(std::span<const Piece> pieces) {
  if (pieces.size() == 1) return pieces.front().outcome;
  double count = 0;
  for (const Piece& piece : pieces) count += piece.outcome.loss.count;
  const std::vector<Tree> means = [&] {
    std::vector<Tree> all;
    for (const Piece& piece : pieces) all.emplace_back(piece.outcome.loss.mean.squeeze());
    return all;
  }();
  Shares losses;
  Shares outputs;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const double weight = count > 0 ? pieces[i].outcome.loss.count / count : 0;
    losses.push_back({&means[i], pieces[i].rows, weight});
    outputs.push_back({&pieces[i].outcome.output, pieces[i].rows, weight});
  }
  Outcome whole{{join_tensors(losses, /*is_sum=*/false), count}, join_nodes(outputs, false)};
  if (whole.output.as<Tree::List>()) whole.output = Tree{whole.loss.mean, count};
  return whole;
}

}  // namespace stoker::engine
