#pragma once

// The operands of attention's matmuls, as its tile takes them.

#include <array>

#include "stoker/kernels/attention.h"
#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

inline constexpr int64_t kKeyBlock = 128;

/// How attention divides a thread's workspace.
struct AttentionWorkspace {
  using ForKeys = std::array<float, 2 * kKeyBlock * kMaxHeadSize>;
  using ForQueries = std::array<float, kQueryBlock * kMaxHeadSize>;
  using ForScores = std::array<float, kKeyBlock * kQueryBlock>;

  static AttentionWorkspace& of_thread() {
    static_assert(sizeof(AttentionWorkspace) <= kWorkspaceFloats * sizeof(float));
    return *reinterpret_cast<AttentionWorkspace*>(workspace());
  }

  ForKeys packed_keys, sums_by_key;
  ForQueries q_columns, q_rows, do_columns, do_rows, sums_by_query;
  ForScores scores, bias, ds, packed_scores;
};

inline const Tile& tile_for(const AttentionInput& input) {
  return input.q.rows.first.format == Format::bf16 ? bf16_tile(input.features) : fma_tile();
}

/// Rows are padded to whole cache lines.
constexpr int64_t padded(int64_t size) { return round_up(size, 16); }

/// Rows whose values a matmul sums over.
inline Runs along_depth(ValueRows<const void> rows, int64_t count, int64_t size) {
  return {{rows.first, rows.stride}, {}, count, size, true};
}

/// Rows that a matmul sums over.
inline Runs across_depth(ValueRows<const void> rows, int64_t count, int64_t size) {
  return {{rows.first, rows.stride}, {}, count, size, false};
}

inline Matrix pack_left(const Tile& tile, const Runs& from, float* to) {
  const int64_t stride = padded(tile.words(from.depth()));
  tile.pack_whole(from, tile.left(to, from.depth(), stride));
  return {to, stride};
}

inline Matrix pack_right(const Tile& tile, const Runs& from, float* to) {
  const int64_t stride = padded(from.breadth());
  tile.pack_whole(from, tile.right(to, from.depth(), stride));
  return {to, stride};
}

/// One head's keys and values. If they all fit the workspace, each block of them is packed once for
/// all the queries of a task.
class PackedKeys {
 public:
  enum Which : std::uint8_t { keys, values };

  PackedKeys(const AttentionInput& input, int64_t sample, int64_t key_head)
      : tile_(tile_for(input)),
        rows_{input.k.of(sample, key_head), input.v.of(sample, key_head)},
        sizes_{input.key_size, input.value_size},
        all_fit_(divide_up(input.keys, kKeyBlock) * (room(keys) + room(values)) <=
                 std::ssize(memory_)) {}

  /// At most `kKeyBlock` rows, for the left of a matmul.
  Matrix left(Which which, Interval range) { return packed(which, range, true); }

  /// The same for the right of one that sums over them. Floats serve for both sides as they are.
  Matrix right(Which which, Interval range) { return packed(which, range, tile_.takes_floats()); }

 private:
  static constexpr int64_t kSizeUnit = 32;
  static constexpr int64_t kMaxBlocks = kMaxHeadSize / kSizeUnit;

  struct Entry {
    Interval range;
    Matrix matrix;
  };

  /// For floats, or for pairs on both sides.
  int64_t room(Which which) const { return kKeyBlock * round_up(sizes_[which], kSizeUnit); }

  Matrix packed(Which which, Interval range, bool is_left) {
    const int64_t block = all_fit_ ? range.begin / kKeyBlock : 0;
    Entry& entry = entries_[block][which][is_left];
    if (entry.range == range) return entry.matrix;
    float* const to = &memory_[block * (room(keys) + room(values)) + which * room(keys)];
    const ValueRows<const void> rows = rows_[which].from(range.begin);
    entry = {range, is_left ? pack_left(tile_, along_depth(rows, range.size(), sizes_[which]), to)
                            : pack_right(tile_, across_depth(rows, range.size(), sizes_[which]),
                                         to + room(which) / 2)};
    return entry.matrix;
  }

  const Tile& tile_;
  AttentionWorkspace::ForKeys& memory_ = AttentionWorkspace::of_thread().packed_keys;
  std::array<ValueRows<const void>, 2> rows_;
  std::array<int64_t, 2> sizes_;
  bool all_fit_;
  std::array<std::array<std::array<Entry, 2>, 2>, kMaxBlocks> entries_{};
};

}  // namespace stoker::kernels::inline STOKER_ISA
