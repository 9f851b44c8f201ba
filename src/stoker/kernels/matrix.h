#pragma once

#include <cstdint>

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

}  // namespace stoker::kernels
