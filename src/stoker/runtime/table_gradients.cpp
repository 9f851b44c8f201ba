#include "stoker/runtime/table_gradients.h"

#include <ATen/ops/_lazy_clone.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <span>

#include "stoker/allocator/pool.h"
#include "stoker/core/tensors.h"
#include "stoker/dispatch/scope.h"
#include "stoker/kernels/job.h"
#include "stoker/kernels/sum_by_index.h"
#include "stoker/kernels/threads.h"

namespace stoker::runtime {
namespace {

using kernels::kLiveBlock;

constexpr int64_t kSmallestKeptTable = int64_t{1} << 18;
constexpr int kMostLostLoans = 3;

thread_local std::optional<TableGradients*> chosen_tables;

TableGradients* tables_in_use() {
  if (chosen_tables) return *chosen_tables;
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  return scope && scope->is_process_wide && scope->kernels ? &TableGradients::of_thread() : nullptr;
}

void for_each_live_block(const at::Tensor& gradient, const uint8_t* live_blocks, const auto& work) {
  float* const values = mutable_floats(gradient);
  const int64_t size = gradient.numel();
  kernels::parallel_for(kernels::divide_up(size, kLiveBlock), 1024,
                        [&](int64_t begin, int64_t end) {
                          for (int64_t block = begin; block < end; ++block) {
                            if (live_blocks[block] == 0) continue;
                            const int64_t first = block * kLiveBlock;
                            work(std::span(values + first, std::min(kLiveBlock, size - first)));
                          }
                        });
}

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

TableGradients& TableGradients::of_thread() {
  thread_local TableGradients tables;
  return tables;
}

TableGradients::InUse::InUse(TableGradients* tables)
    : outer_(std::exchange(chosen_tables, tables)) {}

TableGradients::InUse::~InUse() { chosen_tables = outer_; }

bool TableGradients::Table::is_for(const at::Tensor& parameter) const {
  return parameter.unsafeGetTensorImpl() == identity && parameter.has_storage() &&
         parameter.storage().unsafeGetStorageImpl() == weight._unsafe_get_target();
}

bool TableGradients::Table::is_memory_of(const at::Tensor& gradient) const {
  return kept.defined() && is_plain_float(gradient) && gradient.is_contiguous() &&
         gradient.numel() == kept.numel() && floats(gradient) == floats(kept);
}

void TableGradients::Table::clear_live_blocks() {
  for_each_live_block(kept, live_blocks.data(),
                      [](std::span<float> block) { std::ranges::fill(block, 0.0F); });
  std::ranges::fill(live_blocks, 0);
}

TableGradients::Table* TableGradients::owner_of(const at::Tensor& gradient) {
  TableGradients* const in_use = gradient.numel() < kSmallestKeptTable ? nullptr : tables_in_use();
  if (!in_use) return nullptr;
  for (Table& table : in_use->tables_) {
    if (table.is_memory_of(gradient)) return &table;
  }
  return nullptr;
}

bool TableGradients::serves(const at::Tensor& parameter) const {
  const auto is_it = [&](const at::Tensor& own) { return own.is_same(parameter); };
  return !parameters_ || std::ranges::any_of(*parameters_, is_it);
}

at::Tensor TableGradients::lend(const at::Tensor& parameter, Add add) {
  TableGradients* const in_use = tables_in_use();
  if (!in_use || parameter.numel() < kSmallestKeptTable || !in_use->serves(parameter)) return {};
  std::vector<Table>& tables = in_use->tables_;
  std::erase_if(tables, [](const Table& known) { return known.weight.expired(); });
  auto table =
      std::ranges::find_if(tables, [&](const Table& known) { return known.is_for(parameter); });
  if (table == tables.end()) {
    table = tables.insert(
        table, {parameter.storage().getWeakStorageImpl(), parameter.unsafeGetTensorImpl()});
  }
  if (table->loan && !table->loan->expired()) return {};
  // With no review, no update of Stoker's has read the map.
  if (std::exchange(table->awaits_review, false)) ++table->losses;
  if (table->losses >= kMostLostLoans) {
    table->kept.reset();
    return {};
  }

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

void TableGradients::scale(const at::Tensor& gradient, float factor) {
  add(gradient, [=](const at::Tensor& values, const uint8_t* live_blocks) {
    if (!live_blocks) return void(values.mul_(factor));
    for_each_live_block(values, live_blocks, [=](std::span<float> block) {
      for (float& value : block) value *= factor;
    });
    values.unsafeGetTensorImpl()->bump_version();
  });
}

const uint8_t* TableGradients::live_blocks(const at::Tensor& gradient) {
  const Table* table = owner_of(gradient);
  return table ? table->live_blocks.data() : nullptr;
}

void TableGradients::review() {
  std::erase_if(tables_, [&](const Table& table) {
    const auto is_its = [&](const at::Tensor& parameter) { return table.is_for(parameter); };
    return parameters_ ? std::ranges::none_of(*parameters_, is_its) : table.weight.expired();
  });
  for (Table& table : tables_) {
    if (!std::exchange(table.awaits_review, false)) continue;
    const auto lent = table.loan ? table.loan->lock() : nullptr;
    table.losses = lent && lent->data() == floats(table.kept) ? 0 : table.losses + 1;
    if (table.losses >= kMostLostLoans) table.kept.reset();
  }
}

}  // namespace stoker::runtime
