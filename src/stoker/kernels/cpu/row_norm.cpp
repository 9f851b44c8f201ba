#include "stoker/kernels/row_norm.h"

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/prefetch.h"

namespace stoker::kernels {
namespace {

Vec load_or(const float* values, int64_t index, int64_t count, float otherwise) {
  return values ? load(values + index, count) : splat(otherwise);
}

template <class Element>
[[gnu::flatten]] void forward_row(const RowNorm job, int64_t row) {
  const Element* x = job.input.as<Element>() + row * job.columns;
  Element* y = job.output.as<Element>() + row * job.columns;
  const RowPrefetch fetch_y(y, job.columns);
  const RowPrefetch fetch_next_x = prefetch_after(x, job, row);
  const float share = 1 / static_cast<float>(job.columns);
  float mean = 0;
  if (job.means) {
    // Measured from the first value, the mean of a constant row is exact. A rounded one would leave
    // a residue, which is then normalised.
    const float first = load(x, 1)[0];
    mean = job.means[row] = first + share * sum_over(job.columns, [&](int64_t i, int64_t count) {
                                      fetch_y(i);
                                      return load(x + i, count) - first;
                                    });
  }
  const float variance = share * sum_over(job.columns, [&](int64_t i, int64_t count) {
                           fetch_next_x(i);
                           const Vec centred = load(x + i, count) - mean;
                           return centred * centred;
                         });
  const float inverse = job.inverse_deviations[row] = 1 / std::sqrt(variance + job.eps);
  for_each_vector(0, job.columns, [&](int64_t i, int64_t count) {
    const Vec normal = (load(x + i, count) - mean) * inverse;
    store(y + i, normal * load_or(job.weight, i, count, 1) + load_or(job.bias, i, count, 0), count);
  });
}

/// With n the normalised row and g = dy weight: dx = (g - mean(g) - n mean(g n)) inverse_deviation.
/// Adds dy n and dy to the padded arrays `weight_sums` and `bias_sums`, where they are not null.
template <class Element>
[[gnu::flatten]] void backward_row(const RowNormBackward job, int64_t row, float* weight_sums,
                                   float* bias_sums) {
  const Element* x = job.input.as<Element>() + row * job.columns;
  const Element* dy = job.gradient.as<Element>() + row * job.columns;
  Element* dx = job.input_gradient ? job.input_gradient.as<Element>() + row * job.columns : nullptr;
  const float mean = job.means ? job.means[row] : 0;
  const float inverse = job.inverse_deviations[row];
  const auto normal = [&](int64_t i, int64_t count) {
    return (load(x + i, count) - mean) * inverse;
  };

  const RowPrefetch fetch_dx(dx, job.columns);
  Vec g_total{};
  const float gn_total = sum_over(job.columns, [&](int64_t i, int64_t count) {
    fetch_dx(i);
    const Vec upstream = load(dy + i, count);
    const Vec n = normal(i, count);
    if (weight_sums) store(weight_sums + i, load(weight_sums + i) + upstream * n);
    if (bias_sums) store(bias_sums + i, load(bias_sums + i) + upstream);
    const Vec g = upstream * load_or(job.weight, i, count, 1);
    g_total += g;
    return g * n;
  });
  if (!dx) return;

  const float share = 1 / static_cast<float>(job.columns);
  const float g_mean = job.means ? sum_of_lanes(g_total) * share : 0;
  const float gn_mean = gn_total * share;
  const RowPrefetch fetch_next_x = prefetch_after(x, job, row);
  const RowPrefetch fetch_next_dy = prefetch_after(dy, job, row);
  for_each_vector(0, job.columns, [&](int64_t i, int64_t count) {
    fetch_next_x(i);
    fetch_next_dy(i);
    const Vec g = load(dy + i, count) * load_or(job.weight, i, count, 1);
    store(dx + i, (g - g_mean - normal(i, count) * gn_mean) * inverse, count);
  });
}

/// A row whose input is not finite has an inverse deviation of zero or NaN, and gives NaN.
template <class Element>
bool has_zero_gradient(const RowNormBackward& job, int64_t row) {
  return std::isnormal(job.inverse_deviations[row]) &&
         all_zero(job.gradient.as<Element>() + row * job.columns, job.columns);
}

/// Each task's share of a gradient that sums over the rows. It takes no memory if that is null.
class ColumnSums {
 public:
  ColumnSums(float* total, int64_t parts, int64_t columns)
      : total_(total),
        parts_(parts),
        columns_(columns),
        padded_(round_up(columns, 16)),
        sums_(total ? allocate_floats(parts * padded_) : nullptr) {}

  float* zeroed(int64_t part) const {
    if (!total_) return nullptr;
    float* own = sums_.get() + part * padded_;
    std::fill_n(own, padded_, 0.0F);
    return own;
  }

  void add_up() const {
    if (total_) add_parts(sums_.get(), parts_, padded_, columns_, total_);
  }

 private:
  float* total_;
  int64_t parts_;
  int64_t columns_;
  int64_t padded_;
  std::shared_ptr<float> sums_;
};

}  // namespace

template <>
void RowNorm::run<kIsa>() const {
  with_float_or_half(input.format, [this]<class Element> {
    for_each_row(rows, columns, [this](int64_t row) { forward_row<Element>(*this, row); });
  });
}

template <>
void RowNormBackward::run<kIsa>() const {
  constexpr int64_t kMaxParts = 256;
  const int64_t grain =
      std::max({rows_per_task(2 * columns), divide_up(rows, kMaxParts), int64_t{8}});
  const ColumnSums of_weight(weight_gradient, divide_up(rows, grain), columns);
  const ColumnSums of_bias(bias_gradient, divide_up(rows, grain), columns);
  const bool may_skip = !weight || all_finite(weight, columns);
  with_float_or_half(input.format, [&]<class Element> {
    parallel_for(rows, grain, [&](int64_t begin, int64_t end) {
      float* weight_sums = of_weight.zeroed(begin / grain);
      float* bias_sums = of_bias.zeroed(begin / grain);
      for (int64_t row = begin; row < end; ++row) {
        if (!may_skip || !has_zero_gradient<Element>(*this, row)) {
          backward_row<Element>(*this, row, weight_sums, bias_sums);
        } else if (input_gradient) {
          std::memset(input_gradient.from(row * columns).data, 0, columns * sizeof(Element));
        }
      }
    });
  });
  of_weight.add_up();
  of_bias.add_up();
}

}  // namespace stoker::kernels
