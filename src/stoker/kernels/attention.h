#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels {

/// Queries are taken this many at a time, so that one 64-bit word holds a key's bit for each.
inline constexpr int64_t kQueryBlock = 64;
inline constexpr int64_t kMaxHeadSize = 512;

/// A matrix for each sample and head. A stride of 0 shares one among them.
template <class Element>
struct HeadsOf {
  MatrixOf<Element> first;
  int64_t sample_stride = 0;
  int64_t head_stride = 0;

  MatrixOf<Element> of(int64_t sample, int64_t head) const {
    return {first.data + sample * sample_stride + head * head_stride, first.row_stride,
            first.column_stride};
  }
};

/// Contiguous rows of fp32, bf16 or f16. `Void` is void or const void.
template <class Void>
struct ValueRows {
  ArrayOf<Void> first;
  int64_t stride = 0;

  ArrayOf<Void> operator[](int64_t row) const { return first.from(row * stride); }
  ValueRows from(int64_t row) const { return {(*this)[row], stride}; }
};

/// Such rows for each sample and head.
template <class Void>
struct ValueHeads {
  ValueRows<Void> rows;
  int64_t sample_stride = 0;
  int64_t head_stride = 0;

  ValueRows<Void> of(int64_t sample, int64_t head) const {
    return {rows.first.from(sample * sample_stride + head * head_stride), rows.stride};
  }
};

/// dropout(softmax(scale q k^T + bias, over the visible keys)) v. A query that sees no key gives
/// zeros. Sums are fp32, and q, k, v, the output and their gradients all have one format.
struct AttentionInput {
  int64_t samples = 0;
  int64_t heads = 0;
  int64_t heads_per_key_head = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  ValueHeads<const void> q, k, v;
  float scale = 1;

  /// With features for bf16, the softmax and its gradient are rounded to it for their matmuls.
  Isa features = Isa::portable;

  bool causal = false;
  /// Query blocks x keys: bit i says whether the block's query i sees the key. Null if all do.
  HeadsOf<const uint64_t> visible;
  HeadsOf<const float> bias;  ///< Queries x keys, with a stride of 1 in one direction. May be null.

  const uint32_t* kept = nullptr;  ///< Dropout's mask of samples x heads x queries x keys, or null.
  float keep_scale = 1;
};

/// Turns a mask into the bits of `AttentionInput::visible`. A mask of one query stands for all.
///
/// Models often add the lowest float in place of -infinity. That hides a key too, unless the query
/// has no other: it then attends to all alike.
struct ReadMask {
  int64_t matrices = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  const uint8_t* flags = nullptr;  ///< A contiguous mask is either these or `bias`.
  const float* bias = nullptr;
  uint64_t* visible = nullptr;
  bool* has_bias = nullptr;  ///< Set if a visible key has a bias other than zero.

  template <Isa>
  void run() const;
};

/// For each sample, head and query block, the 64 largest scores and then the 64 inverse sums.
inline constexpr int64_t kNormalisersPerBlock = 2 * kQueryBlock;

struct Attention {
  AttentionInput input;
  ValueHeads<void> output;
  float* normalisers = nullptr;

  template <Isa>
  void run() const;
};

struct AttentionBackward {
  AttentionInput input;
  ValueHeads<const void> output, output_gradient;
  const float* normalisers = nullptr;
  ValueHeads<void> dq, dk, dv;
  HeadsOf<float> dbias;  ///< Queries x keys for each sample and head. May be null.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
