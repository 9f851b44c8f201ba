// Ops that look rows of a table up, or add to them. A lookup's forward pass is torch's. Its
// gradient costs its live rows: they are added to a sum that is there already, or else to zeros
// that are kept between steps.

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_embedding_bag.h>
#include <ATen/ops/_embedding_bag_backward.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/index.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/zeros.h>

#include <optional>
#include <utility>

#include "stoker/core/single_thread.h"
#include "stoker/dispatch/graph.h"
#include "stoker/hardware/cpu.h"
#include "stoker/kernels/sum_by_index.h"
#include "stoker/kernels/threads.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/table_gradients.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::ops {
namespace {

/// What is to be added to the rows of a table. kernels::SumByIndex says what each field means.
struct IndexedTerms {
  at::Tensor indices;  ///< Of any shape and either type of index, and all in range.
  at::Tensor values;   ///< A matrix in fp32.
  at::Tensor sources;
  at::Tensor weights;
  int64_t padding_row = -1;
  bool takes_mean = false;
};

using IndexPut = at::_ops::_index_put_impl_;
using IndexList = c10::List<std::optional<at::Tensor>>;

/// Whether every index names one of so many rows, from either end.
bool are_in_range(const at::Tensor& indices, int64_t rows) {
  if (indices.numel() == 0) return true;
  const auto [least, most] = at::aminmax(indices);
  return least.item<int64_t>() >= -rows && most.item<int64_t>() < rows;
}

/// Adds the terms to a contiguous fp32 table whose rows are as wide as the values.
void sum_by_index(Isa isa, const IndexedTerms& terms, const at::Tensor& table,
                  uint8_t* live_blocks = nullptr) {
  const at::Tensor indices = terms.indices.to(at::kLong).contiguous();
  const at::Tensor values = terms.values.stride(1) == 1 ? terms.values : terms.values.contiguous();
  const at::Tensor weights = terms.weights.defined() ? terms.weights.contiguous() : at::Tensor();
  kernels::run(isa, kernels::SumByIndex{.terms = indices.numel(),
                                        .indices = indices.const_data_ptr<int64_t>(),
                                        .sources = terms.sources.defined()
                                                       ? terms.sources.const_data_ptr<int64_t>()
                                                       : nullptr,
                                        .weights = floats(weights),
                                        .values = floats(values),
                                        .value_stride = values.stride(0),
                                        .padding_row = terms.padding_row,
                                        .takes_mean = terms.takes_mean,
                                        .rows = table.numel() / values.size(1),
                                        .width = values.size(1),
                                        .table = mutable_floats(table),
                                        .live_blocks = live_blocks});
}

bool sum_by_index_agrees(Isa isa) {
  const at::Tensor indices = runtime::sample({90}).add_(1).mul_(140).to(at::kLong);
  const at::Tensor values = runtime::sample({90, 83}, 1);
  const at::Tensor table = runtime::sample({300, 83}, 2);
  const at::Tensor expected = table.index_add(0, indices, values);
  sum_by_index(isa, {indices, values}, table);
  return runtime::nearly_equal(table, expected);
}

constinit const runtime::KernelChoice kSumByIndexChoice("sum by index", &sum_by_index_agrees);

/// The build for so many terms and rows, or nothing if the sum is left to torch.
std::optional<Isa> sum_by_index_isa(int64_t terms, int64_t rows) {
  if (!std::in_range<uint32_t>(std::max(terms, rows))) return std::nullopt;
  return kSumByIndexChoice.get();
}

/// One index for the leading dimensions taken as one. Undefined for any other kind of indexing,
/// and for a call that torch will refuse.
at::Tensor flat_index(const at::Tensor& table, const IndexList& indices) {
  if (std::cmp_greater(indices.size(), table.dim())) return {};
  at::Tensor flat;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const at::Tensor index = or_undefined(indices[dim]);
    const int64_t size = table.size(dim);
    if (!is_plain_cpu(index) || index.scalar_type() != at::kLong || !are_in_range(index, size) ||
        (dim > 0 && !at::are_expandable(flat.sizes(), index.sizes()))) {
      return {};
    }
    flat = dim == 0 ? index : index.remainder(size).add(flat, size);
  }
  return flat;
}

bool put_by_kernel(const at::Tensor& table, const IndexList& indices, const at::Tensor& values) {
  if (!plain_floats(table, values) || !table.is_contiguous() || table.numel() == 0 ||
      values.numel() < kernels::kElementsPerTask || table.is_alias_of(values)) {
    return false;
  }
  const at::Tensor flat = flat_index(table, indices);
  if (!flat.defined() || flat.numel() == 0) return false;
  const at::IntArrayRef row_shape = table.sizes().slice(indices.size());
  const int64_t width = c10::multiply_integers(row_shape);
  c10::DimVector shape(flat.sizes());
  shape.append(row_shape.begin(), row_shape.end());
  const std::optional<Isa> isa = sum_by_index_isa(flat.numel(), table.numel() / width);
  if (!isa || !at::is_expandable_to(values.sizes(), shape)) return false;
  sum_by_index(*isa, {flat, values.expand(shape).reshape({-1, width})}, table);
  return true;
}

/// On a CPU, torch's threads race to add the terms of `index_put_(accumulate=True)`, so that a run
/// would not repeat. In a scope they are added in order: by the kernel, or else by one thread.
at::Tensor& put_in_one_order(c10::DispatchKeySet keys, at::Tensor& table, const IndexList& indices,
                             const at::Tensor& values, bool accumulates, bool unsafe) {
  std::optional<SingleThreadGuard> alone;
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (accumulates && table.is_cpu() && scope) {
    if (scope->kernels && !dispatch::is_jit_tracing() && put_by_kernel(table, indices, values)) {
      return table;
    }
    alone.emplace();
  }
  return IndexPut::redispatch(keys & dispatch::kBackends, table, indices, values, accumulates,
                              unsafe);
}

const RawRoute<IndexPut, &put_in_one_order> kSumByIndex;

using runtime::TableGradients;

struct TableInfo {
  int64_t rows() const { return shape[0]; }
  int64_t width() const { return c10::multiply_integers(shape) / rows(); }

  Isa isa;
  c10::DimVector shape;
  int64_t padding_row = -1;
  bool takes_mean = false;
};

/// What the running node gives for the table, its first input.
at::Tensor table_gradient(const TableInfo& table, const IndexedTerms& terms) {
  TORCH_CHECK_INDEX(are_in_range(terms.indices, table.rows()),
                    "an index was changed after the forward pass, and is out of range");
  const auto add = [&](const at::Tensor& sum, uint8_t* live_blocks) {
    sum_by_index(table.isa, terms, sum, live_blocks);
  };
  const int64_t dead_rows = std::max<int64_t>(table.rows() - terms.indices.numel(), 0);
  const auto spared = [&](at::Tensor gradient) {
    runtime::count_work(runtime::Work::embedding_rows, 4.0 * dead_rows * table.width());
    return gradient;
  };

  if (auto gradient = dispatch::add_to_accumulated_gradient(
          [&](const at::Tensor& sum) { TableGradients::add(sum, add); })) {
    return spared(std::move(*gradient));
  }
  if (const at::Tensor leaf = dispatch::accumulating_leaf();
      leaf.defined() && leaf.sizes() == table.shape && dead_rows >= table.rows() / 2) {
    if (at::Tensor gradient = TableGradients::lend(leaf, add); gradient.defined()) {
      return spared(std::move(gradient));
    }
  }
  at::Tensor gradient = at::zeros(table.shape, at::kFloat);
  add(gradient, nullptr);
  return gradient;
}

/// `embedding`, and indexing of the first dimension.
struct Lookup : torch::autograd::Function<Lookup> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*table*/,
                            const at::Tensor& indices, const TableInfo& info,
                            c10::function_ref<at::Tensor()> look_up) {
    context->save_for_backward({indices});
    context->set_materialize_grads(false);
    SavedInfo<TableInfo>::write(context, info);
    return look_up();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(4);
    const TableInfo& table = SavedInfo<TableInfo>::read(context);
    const at::Tensor indices = context->get_saved_variables()[0];
    const at::Tensor values = gradients[0].reshape({indices.numel(), table.width()});
    if (needs_torch_ops(values) || dispatch::is_under_mode()) {
      const at::Tensor sum =
          at::embedding_dense_backward(values, indices.flatten().remainder(table.rows()),
                                       table.rows(), table.padding_row, table.takes_mean);
      return {sum.view(table.shape), {}, {}, {}};
    }
    const IndexedTerms terms{.indices = indices,
                             .values = values,
                             .padding_row = table.padding_row,
                             .takes_mean = table.takes_mean};
    return {table_gradient(table, terms), {}, {}, {}};
  }
};

/// The bag of each index.
at::Tensor bag_numbers(const at::Tensor& offsets, int64_t bags, int64_t terms) {
  const at::Tensor wide = offsets.to(at::kLong).clamp(0, terms).contiguous();
  at::Tensor numbers = at::zeros({terms}, at::kLong);
  const auto* starts = wide.const_data_ptr<int64_t>();
  auto* to = numbers.mutable_data_ptr<int64_t>();
  kernels::for_each_row(bags, kernels::divide_up(terms, bags) * 8, [=](int64_t bag) {
    const int64_t end = bag + 1 < bags ? starts[bag + 1] : terms;
    for (int64_t term = starts[bag]; term < end; ++term) to[term] = bag;
  });
  return numbers;
}

enum BagMode : std::uint8_t { kBagSum, kBagMean };

struct BagLookup : torch::autograd::Function<BagLookup> {
  struct Info {
    TableInfo table;
    int64_t mode;
    bool has_last_offset;
  };

  static variable_list forward(AutogradContext* context, const at::Tensor& table,
                               const at::Tensor& indices, const at::Tensor& offsets,
                               const Optional& weights, const Info& info) {
    const auto [output, bag_of, sizes, maxima] =
        at::_embedding_bag(table, indices, offsets, false, info.mode, false, weights,
                           info.has_last_offset, info.table.padding_row);
    context->mark_non_differentiable({bag_of, sizes, maxima});
    context->save_for_backward({indices, offsets, or_undefined(weights), bag_of, sizes, maxima});
    context->set_materialize_grads(false);
    SavedInfo<Info>::write(context, info);
    return {output, bag_of, sizes, maxima};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(5);
    const at::Tensor& gradient = gradients[0];
    if (!gradient.defined()) return results;
    const auto& [table, mode, has_last_offset] = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const auto [indices, offsets, weights, bag_of, sizes, maxima] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5]);
    if (needs_torch_ops(gradient) || dispatch::is_under_mode()) {
      results[0] =
          at::_embedding_bag_backward(gradient, indices, offsets, bag_of, sizes, maxima,
                                      table.rows(), false, mode, false, weights, table.padding_row);
      return results;
    }
    const int64_t bags = gradient.size(0);
    const at::Tensor values = mode == kBagMean
                                  ? gradient.div(sizes.narrow(0, 0, bags).clamp_min(1).unsqueeze(1))
                                  : gradient;
    results[0] = table_gradient(
        table,
        {indices, values, bag_numbers(offsets, bags, indices.numel()), weights, table.padding_row});
    return results;
  }
};

bool is_trained(const at::Tensor& table) {
  return c10::GradMode::is_enabled() && table.requires_grad();
}

bool holds_indices(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) &&
         (tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt);
}

/// Calls `take(info)`, unless the lookup must be left to torch.
template <class Result = at::Tensor>
Routed<Result> with_table(const at::Tensor& table, const at::Tensor& indices, const auto& take) {
  if (!is_plain_float(table) || !holds_indices(indices)) return kNotPlainFloat;
  if (table.numel() == 0 || indices.numel() == 0) return kUnusualShape;
  const std::optional<Isa> isa = sum_by_index_isa(indices.numel(), table.size(0));
  if (!isa) return kNoKernel;
  return take(TableInfo{*isa, c10::DimVector(table.sizes())});
}

Routed<at::Tensor> embedding(at::ScalarType /*type*/, const at::Tensor& table,
                             const at::Tensor& indices, const c10::SymInt& padding_row,
                             bool by_frequency, bool is_sparse) {
  if (!is_trained(table) || is_sparse || table.dim() != 2) return kNothingToDo;
  return with_table(table, indices, [&](TableInfo info) {
    info.padding_row = padding_row.expect_int();
    info.takes_mean = by_frequency;
    return Lookup::apply(table, indices, info, [&] { return at::embedding(table, indices); });
  });
}

/// Most indexing is not of tables, and a small tensor has no zeros worth sparing.
bool is_table_lookup(const at::Tensor& table, const at::Tensor& indices) {
  return is_trained(table) && is_plain_float(table) && holds_indices(indices) && table.dim() >= 2 &&
         table.is_contiguous() && table.numel() >= kernels::kElementsPerTask;
}

Routed<at::Tensor> index_rows(at::ScalarType /*type*/, const at::Tensor& table,
                              const c10::List<std::optional<at::Tensor>>& list) {
  const at::Tensor indices = list.size() == 1 ? or_undefined(list[0]) : at::Tensor();
  if (!is_table_lookup(table, indices)) return kNothingToDo;
  return with_table(table, indices, [&](const TableInfo& info) {
    return Lookup::apply(table, indices, info, [&] { return at::index(table, list); });
  });
}

Routed<at::Tensor> select_rows(at::ScalarType /*type*/, const at::Tensor& table, int64_t dim,
                               const at::Tensor& indices) {
  if (!is_table_lookup(table, indices) || (dim != 0 && dim != -table.dim())) return kNothingToDo;
  return with_table(table, indices, [&](const TableInfo& info) {
    return Lookup::apply(table, indices, info, [&] { return at::index_select(table, 0, indices); });
  });
}

using BagResults = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// Inlined, it makes GCC 12 warn of an uninitialised variant.
[[gnu::noinline]] Routed<BagResults> embedding_bag(at::ScalarType /*type*/, const at::Tensor& table,
                                                   const at::Tensor& indices,
                                                   const at::Tensor& offsets, bool by_frequency,
                                                   int64_t mode, bool is_sparse,
                                                   const Optional& given_weights,
                                                   bool has_last_offset, int64_t padding_row) {
  if (!is_trained(table) || is_sparse || table.dim() != 2) return kNothingToDo;
  const at::Tensor weights = or_undefined(given_weights);
  if ((mode != kBagSum && mode != kBagMean) || by_frequency ||
      (weights.defined() && (!is_plain_float(weights) || weights.requires_grad()))) {
    return Declined{"a maximum, scaling by frequency or trained sample weights"};
  }
  if (!holds_indices(offsets) || offsets.dim() != 1 || indices.dim() != 1 ||
      offsets.numel() < (has_last_offset ? 2 : 1) ||
      (has_last_offset && offsets[-1].item<int64_t>() != indices.numel())) {
    return kUnusualShape;
  }
  return with_table<BagResults>(table, indices, [&](TableInfo info) {
    info.padding_row = padding_row;
    const variable_list results = BagLookup::apply(table, indices, offsets, given_weights,
                                                   BagLookup::Info{info, mode, has_last_offset});
    return BagResults{results[0], results[1], results[2], results[3]};
  });
}

struct BeforeLookupsAutograd {
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::AutogradCPU;

  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& scope) {
    return scope.kernels ? std::optional(at::kFloat) : std::nullopt;
  }
};

const FrontRoute<at::_ops::embedding, BeforeLookupsAutograd, &embedding> kEmbedding;
const FrontRoute<at::_ops::_embedding_bag, BeforeLookupsAutograd, &embedding_bag> kEmbeddingBag;
const FrontRoute<at::_ops::index_Tensor, BeforeLookupsAutograd, &index_rows> kIndexRows;
const FrontRoute<at::_ops::index_select, BeforeLookupsAutograd, &select_rows> kSelectRows;

}  // namespace
}  // namespace stoker::ops
