#include "stoker/runtime/table_gradients.h"

#include <ATen/ops/_lazy_clone.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "stoker/allocator/pool.h"
#include "stoker/core/tensors.h"
#include "stoker/kernels/job.h"
#include "stoker/kernels/sum_by_index.h"
#include "stoker/kernels/threads.h"

namespace stoker::runtime {
namespace {

using kernels::kLiveBlock;

constexpr int64_t kSmallestKeptTable = int64_t{1} << 18;
constexpr int kMostLostLoans = 3;

thread_local TableGradients* tables_in_use = nullptr;

}  // namespace

at::Tensor untouched_zeros(at::IntArrayRef shape) {
  const size_t bytes = c10::multiply_integers(shape) * sizeof(float);
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       allocator::pool::allocate_untouched(bytes), c10::GetCPUAllocator(),
                       /*resizable=*/true);
  at::Tensor zeros = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      caffe2::TypeMeta::Make<float>());
  zeros.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return zeros;
}

TableGradients::InUse::InUse(TableGradients* tables)
    : outer_(std::exchange(tables_in_use, tables)) {}

TableGradients::InUse::~InUse() { tables_in_use = outer_; }

bool TableGradients::Table::is_memory_of(const at::Tensor& gradient) const {
  return kept.defined() && is_plain_float(gradient) && gradient.is_contiguous() &&
         gradient.numel() == kept.numel() && floats(gradient) == floats(kept);
}

void TableGradients::Table::clear_live_blocks() {
  float* const values = mutable_floats(kept);
  const int64_t size = kept.numel();
  kernels::parallel_for(std::ssize(live_blocks), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      if (live_blocks[block] == 0) continue;
      live_blocks[block] = 0;
      std::fill_n(values + block * kLiveBlock, std::min(kLiveBlock, size - block * kLiveBlock), 0);
    }
  });
}

TableGradients::Table* TableGradients::owner_of(const at::Tensor& gradient) {
  if (!tables_in_use || gradient.numel() < kSmallestKeptTable) return nullptr;
  for (Table& table : tables_in_use->tables_) {
    if (table.is_memory_of(gradient)) return &table;
  }
  return nullptr;
}

bool TableGradients::serves(const at::Tensor& parameter) const {
  return std::ranges::any_of(*parameters_,
                             [&](const at::Tensor& own) { return own.is_same(parameter); });
}

at::Tensor TableGradients::lend(const at::Tensor& parameter, Add add) {
  if (!tables_in_use || parameter.numel() < kSmallestKeptTable || !tables_in_use->serves(parameter))
    return {};
  std::vector<Table>& tables = tables_in_use->tables_;
  auto table = std::ranges::find_if(
      tables, [&](const Table& known) { return known.parameter.is_same(parameter); });
  if (table == tables.end()) table = tables.insert(table, {parameter});
  if (table->losses >= kMostLostLoans || (table->loan && !table->loan->expired())) return {};

  if (table->kept.defined() && table->kept.sizes() == parameter.sizes()) {
    table->clear_live_blocks();
  } else {
    table->kept = untouched_zeros(parameter.sizes());
    table->live_blocks.assign(kernels::divide_up(parameter.numel(), kLiveBlock), 0);
  }
  add(table->kept, table->live_blocks.data());
  at::Tensor gradient = at::_lazy_clone(table->kept);
  table->loan = gradient.storage().getWeakStorageImpl();
  table->awaits_review = true;
  return gradient;
}

void TableGradients::add(const at::Tensor& gradient, Add add) {
  Table* const table = owner_of(gradient);
  if (!table) return add(gradient, nullptr);
  table->kept.reset();  // The last holder writes without a copy.
  add(gradient, table->live_blocks.data());
  table->kept = at::_lazy_clone(gradient);
}

const uint8_t* TableGradients::live_blocks(const at::Tensor& gradient) {
  const Table* table = owner_of(gradient);
  return table ? table->live_blocks.data() : nullptr;
}

void TableGradients::review() {
  std::erase_if(tables_, [&](const Table& table) { return !serves(table.parameter); });
  for (Table& table : tables_) {
    if (!std::exchange(table.awaits_review, false)) continue;
    table.losses = table.is_memory_of(table.parameter.grad()) ? 0 : table.losses + 1;
    if (table.losses >= kMostLostLoans) table.kept.reset();
  }
}

}  // namespace stoker::runtime
