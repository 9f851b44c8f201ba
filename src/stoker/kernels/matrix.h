#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// A strided matrix in someone else's memory. Strides count elements.
template <class Element>
struct MatrixOf {
  Element* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Element* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  MatrixOf from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  MatrixOf transposed() const { return {data, column_stride, row_stride}; }
};

using Matrix = MatrixOf<const float>;

struct QuantizedBlocks;

/// Has fp32 values read as if they had been cast to `format`, if that has 16 bits.
inline Array read_as(Format format, Array values) {
  if (values.format != Format::f32 || bytes_of(format) != 2) return values;
  return {values.data, format == Format::f16 ? Format::f32_as_f16 : Format::f32_as_bf16};
}

/// A strided matrix in any format.
struct Operand {
  Array values;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  const QuantizedBlocks* blocks = nullptr;  ///< Quantised values, in place of `values`.
  int64_t first = 0;                        ///< Where in `blocks` the matrix starts.

  Operand from(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    if (blocks) return {values, row_stride, column_stride, blocks, first + offset};
    return {values.from(offset), row_stride, column_stride};
  }
  Operand transposed() const { return {values, column_stride, row_stride, blocks, first}; }

  template <class Element>
  MatrixOf<const Element> as() const {
    return {values.as<Element>(), row_stride, column_stride};
  }
};

/// Which rows of a matrix take part: those that `indices` lists, or else all in turn.
struct Selection {
  const int64_t* indices = nullptr;
  int64_t first = 0;

  int64_t operator[](int64_t position) const {
    return indices ? indices[first + position] : first + position;
  }
  Selection from(int64_t position) const { return {indices, first + position}; }
};

/// Transposes each of a batch of contiguous matrices of f32, bf16 or f16, bit for bit.
struct Transpose {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Array input;
  MutableArray output;  ///< In the same format.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
