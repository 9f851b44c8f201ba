#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

namespace stoker::runtime {

/// Contiguous fp32 zeros, of which only the pages that are written to take memory.
at::Tensor untouched_zeros(at::IntArrayRef shape);

/// Keeps the memory of large tables' gradients from one update to the next, with a map of the
/// blocks that are not zero. So a step clears, writes and reads only its live rows.
///
/// The parameter's `grad` is an ordinary dense tensor, a copy-on-write clone of what is kept here.
/// Whoever else writes to it gets other memory, so the map is right for any tensor that still has
/// this. A table whose gradient is always written to, or added to a dense one, is given up.
class TableGradients {
 public:
  /// Adds to a gradient, and flags the blocks that it writes if the map is not null.
  using Add = c10::function_ref<void(const at::Tensor& gradient, uint8_t* live_blocks)>;

  /// Only these are given gradients. The list may change, and must outlive this.
  explicit TableGradients(const std::vector<at::Tensor>& parameters) : parameters_(&parameters) {}

  /// This thread's own, which serves any parameter. It is in use in the process's scope.
  static TableGradients& of_thread();

  /// While it lives, this thread's static calls go to `tables`, or to none if that is null.
  class InUse {
   public:
    explicit InUse(TableGradients* tables);
    ~InUse();
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;

   private:
    std::optional<TableGradients*> outer_;
  };

  /// A new gradient for the parameter: zeros, after `add`. Undefined if none is kept for it.
  static at::Tensor lend(const at::Tensor& parameter, Add add);

  /// Calls `add` on any gradient, in such a way that a lent one keeps its map.
  static void add(const at::Tensor& gradient, Add add);

  /// Multiplies any dense fp32 gradient by a finite factor, and of a lent one only the live blocks.
  static void scale(const at::Tensor& gradient, float factor);

  /// The gradient's map, as kernels/sum_by_index.h describes it. Null if it has none.
  static const uint8_t* live_blocks(const at::Tensor& gradient);

  /// Notes which loans have lasted. Call it just before the parameters' gradients are dropped.
  void review();

  /// Gives all the kept memory back.
  void clear() { tables_.clear(); }

 private:
  TableGradients() = default;

  struct Table {
    bool is_for(const at::Tensor& parameter) const;
    bool is_memory_of(const at::Tensor& gradient) const;
    void clear_live_blocks();

    // A weak reference to the parameter itself would stop `torch.utils.swap_tensors`.
    c10::weak_intrusive_ptr<c10::StorageImpl> weight;
    const void* identity;
    at::Tensor kept;
    std::vector<uint8_t> live_blocks;
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> loan;
    bool awaits_review = false;
    int losses = 0;  ///< Of loans, in a row.
  };

  static Table* owner_of(const at::Tensor& gradient);
  bool serves(const at::Tensor& parameter) const;

  const std::vector<at::Tensor>* parameters_ = nullptr;
  std::vector<Table> tables_;
};

}  // namespace stoker::runtime
