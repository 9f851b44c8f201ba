#include "stoker/runtime/zero_rows.h"

#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "stoker/kernels/gemm.h"
#include "stoker/kernels/threads.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::runtime {
namespace {

using kernels::FindZeroRows;

/// On a shorter side, to look at a row costs about what it costs to multiply it.
constexpr int64_t kLeastSide = 24;

/// Row numbers, each list in order.
struct RowSplit {
  /// At least one zero row is taken, if there is any, and enough for a whole number of `unit`s.
  RowSplit(Isa isa, FindZeroRows job, int64_t unit = 1) {
    std::vector<uint8_t> is_zero(job.rows);
    job.is_zero = is_zero.data();
    kernels::run(isa, job);
    const int64_t live = std::ranges::count(is_zero, 0);
    int64_t spare = kernels::round_up(live + 1, unit) - live;
    if (live + spare >= job.rows) return;
    taken.reserve(live + spare);
    for (int64_t row = 0; row < job.rows; ++row) {
      if (is_zero[row] && spare > 0) model = row;
      (!is_zero[row] || spare-- > 0 ? taken : skipped).push_back(row);
    }
  }

  std::vector<int64_t> taken;  ///< Empty if nothing is skipped.
  std::vector<int64_t> skipped;
  int64_t model = 0;  ///< A zero row that is taken.
};

void repeat_model_row(const RowSplit& split, kernels::MutableArray c, int64_t columns) {
  const int64_t bytes = columns * bytes_of(c.format);
  char* const rows = c.as<char>();
  kernels::for_each_row(std::ssize(split.skipped), columns, [&](int64_t i) {
    std::memcpy(rows + split.skipped[i] * bytes, rows + split.model * bytes, bytes);
  });
}

void count_multiplies(Work work, size_t rows, int64_t per_row) {
  count_work(work, static_cast<double>(rows) * static_cast<double>(per_row));
}

/// oneDNN keeps memory for each shape that it meets, so it is given few.
constexpr int64_t kTorchRowUnit = 64;

/// To gather and scatter the rows costs about a fifth of a fast 16-bit matmul.
bool repays_copies(const RowSplit& split) {
  return !split.skipped.empty() && 3 * split.skipped.size() >= split.taken.size();
}

FindZeroRows::Rows rows_to_scan(const at::Tensor& matrix) {
  return {array_of(matrix), matrix.stride(0), matrix.size(1)};
}

/// Whether an fp32 matmul looks like x x^T, perhaps times a power of two. Its first row tells.
bool may_be_symmetric(const kernels::Gemm& job) {
  if (job.rows != job.columns || job.b.blocks || job.a.values.format != kernels::Format::f32 ||
      job.b.values.format != kernels::Format::f32) {
    return false;
  }
  int exponent = 0;
  for (int64_t k = 0; k < job.depth; ++k) {
    const float of_a = std::frexp(*job.a.as<float>().at(0, k), &exponent);
    const float of_b = std::frexp(*job.b.as<float>().at(k, 0), &exponent);
    if (std::abs(of_a) != std::abs(of_b)) return false;
  }
  return true;
}

/// The features that this matmul may use.
Isa tile_isa_for(const kernels::Gemm& job) {
  // Split operands would sum an element and its mirror image in different orders, and programs
  // count on a covariance being symmetric.
  const Isa isa = tile_isa();
  return has_amx(isa) && may_be_symmetric(job) ? Isa::portable : isa;
}

}  // namespace

void run_without_zero_rows(Isa isa, kernels::Gemm job) {
  job.features = tile_isa_for(job);
  const auto run = [&] {
    count_multiplies(Work::multiplied, job.batch * job.rows, job.columns * job.depth);
    kernels::run(isa, job);
  };
  if (job.batch > 1 || std::min({job.rows, job.columns, job.depth}) < kLeastSide) return run();

  if (job.a.column_stride == 1 && !job.accumulate) {
    const RowSplit split(isa, {job.rows, {job.a.values, job.a.row_stride, job.depth}});
    if (split.skipped.empty()) return run();
    count_multiplies(Work::zero_rows, split.skipped.size(), job.columns * job.depth);
    job.rows = std::ssize(split.taken);
    job.skipped_rows = std::ssize(split.skipped);
    job.taken_rows = {split.taken.data()};
    run();
    return repeat_model_row(split, job.c, job.columns);
  }

  // The gradient of a weight sums over the rows.
  if (job.a.column_stride == 1 || job.b.column_stride != 1 || job.b.blocks) return run();
  FindZeroRows search{.rows = job.depth,
                      .first = {job.a.values, job.a.column_stride, job.rows},
                      .second = {job.b.values, job.b.row_stride, job.columns},
                      .needs_first_zero = job.sums != nullptr};
  if (!job.sums_are_of_a) std::swap(search.first, search.second);
  const RowSplit split(isa, search);
  if (split.skipped.empty()) return run();
  count_multiplies(Work::zero_rows, split.skipped.size(), job.rows * job.columns);
  job.depth = std::ssize(split.taken);
  job.taken_depths = {split.taken.data()};
  run();
}

at::Tensor map_without_zero_rows(Isa isa, const at::Tensor& rows,
                                 c10::function_ref<at::Tensor(const at::Tensor&)> multiply) {
  if (rows.stride(1) != 1 || rows.size(1) < kLeastSide) return multiply(rows);
  const RowSplit split(isa, {rows.size(0), rows_to_scan(rows)}, kTorchRowUnit);
  if (!repays_copies(split)) return multiply(rows);

  const at::Tensor results = multiply(rows.index_select(0, at::tensor(split.taken)));
  count_multiplies(Work::zero_rows, split.skipped.size(), rows.size(1) * results.size(1));
  const int64_t model = std::ranges::find(split.taken, split.model) - split.taken.begin();
  std::vector<int64_t> sources(rows.size(0), model);
  for (int64_t i = 0; i < std::ssize(split.taken); ++i) sources[split.taken[i]] = i;
  return results.index_select(0, at::tensor(sources));
}

at::Tensor torch_mm_without_zero_rows(Isa isa, const at::Tensor& a, const at::Tensor& b) {
  if (std::min({a.size(0), a.size(1), b.size(1)}) < kLeastSide) return at::cpu::mm(a, b);
  if (a.stride(0) != 1 || b.stride(1) != 1) {
    return map_without_zero_rows(isa, a,
                                 [&](const at::Tensor& rows) { return at::cpu::mm(rows, b); });
  }
  const RowSplit split(isa, {b.size(0), rows_to_scan(a.t()), rows_to_scan(b)}, kTorchRowUnit);
  if (!repays_copies(split)) return at::cpu::mm(a, b);
  count_multiplies(Work::zero_rows, split.skipped.size(), a.size(0) * b.size(1));
  const at::Tensor taken = at::tensor(split.taken);
  return at::cpu::mm(a.t().index_select(0, taken).t(), b.index_select(0, taken));
}

}  // namespace stoker::runtime
