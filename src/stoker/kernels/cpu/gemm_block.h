#pragma once

#include <algorithm>
#include <atomic>
#include <optional>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/gemm.h"

namespace stoker::kernels::inline STOKER_ISA {

/// How far a thread is through its block of a matmul, so that one which has finished can steal the
/// last rows. Cores that others share may differ in speed by half. Nobody ever waits.
///
/// The owner goes through the rows once for each stage, and claims them before it starts on them.
/// So unclaimed rows have had every earlier stage, and are summed in the same order whoever goes
/// on.
class alignas(64) WorkStealing {
 public:
  struct Stolen {
    int64_t stages;  ///< The last so many.
    int64_t top, rows;
  };

  /// Lets others steal rows. Without this, the owner's calls change nothing.
  void open(int64_t stages, int64_t claimed, int64_t rows) {
    is_open_ = stages < (1 << 24) && rows < (1 << 20);
    if (is_open_) state_ = state_of(stages, claimed, rows);
  }

  /// Claims the rows before `end`, in the stage that has `stages` to go. Returns how many of its
  /// `rows` the owner still has.
  int64_t claim(int64_t stages, int64_t end, int64_t rows) {
    if (!is_open_) return rows;
    State now = state_;
    while (!state_.compare_exchange_weak(now, state_of(stages, end, now.rows))) {
    }
    return now.rows;
  }

  /// About half of what is left, if that repays packing b again.
  std::optional<Stolen> steal(const Tile& tile) {
    const int64_t rows_per_packing = 24 * tile.speed;
    for (State now = state_; now.stages > 0;) {
      const int64_t stages = now.stages;
      const int64_t rows = now.rows;
      const int64_t claimed = now.claimed;
      const int64_t half = (stages * rows - claimed) / (2 * stages);
      const int64_t top = round_up(std::max(claimed, rows - half), tile.rows);
      if (rows - top < rows_per_packing) break;
      if (state_.compare_exchange_weak(now, state_of(stages, claimed, top))) {
        return Stolen{stages, top, rows - top};
      }
    }
    return std::nullopt;
  }

 private:
  struct State {
    uint64_t stages : 24;
    uint64_t claimed : 20;
    uint64_t rows : 20;
  };

  static State state_of(uint64_t stages, uint64_t claimed, uint64_t rows) {
    return {stages, std::min(claimed, rows), rows};
  }

  std::atomic<State> state_{};
  bool is_open_ = false;  ///< Only the owner reads it.
};

/// One thread's part of a matmul. `c` and the bias start at its first column.
struct GemmBlock {
  const Tile* tile = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Operand a, b;
  Selection a_rows, depths;
  MutableArray c;
  int64_t c_stride = 0;
  Selection c_rows;
  float alpha = 1;
  const float* bias = nullptr;
  bool accumulate = false;
  float* a_sums = nullptr;  ///< To add to, from the block's first row on. May be null.
  float* b_sums = nullptr;  ///< The same from its first column.
};

/// The most rows that a block should have if `c` is not fp32: its sums wait in the thread's
/// workspace, so that a taller block has narrower stages.
inline constexpr int64_t kMaxRoundedRows = 1056;

/// All of the block, but for what other threads take through `stealing`.
void multiply(const GemmBlock& block, WorkStealing& stealing);

/// What was stolen.
void multiply(GemmBlock block, WorkStealing::Stolen stolen);

/// Does a matmul whose result has only a few rows or columns. False, with nothing done, for others.
bool multiply_if_thin(const Gemm& job);

}  // namespace stoker::kernels::inline STOKER_ISA
