// BatchNorm in training and GroupNorm, on channels-last tensors. They are one computation:
// BatchNorm is GroupNorm with the whole batch as one sample and a group for each channel.

#include "stoker/kernels/channel_norm.h"

#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>

#include <cmath>
#include <vector>

#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using Optional = std::optional<at::Tensor>;

struct Groups {
  static Groups of_batch(const at::Tensor& x) {
    return {{1, x.numel() / x.size(1), x.size(1)}, x.size(1)};
  }
  static Groups of_samples(const at::Tensor& x, int64_t count) {
    return {{x.size(0), x.size(2) * x.size(3), x.size(1)}, count};
  }

  int64_t total() const { return shape.samples * count; }
  int64_t width() const { return shape.channels / count; }
  double elements() const { return static_cast<double>(shape.rows * width()); }

  /// Calls `work(entry, channel)` for each channel of a group. Entries index per-channel arrays.
  void for_each_channel(int64_t group, const auto& work) const {
    const int64_t first_channel = group % count * width();
    for (int64_t i = 0; i < width(); ++i) work(group * width() + i, first_channel + i);
  }

  kernels::ChannelShape shape;
  int64_t count;  ///< Per sample.
};

/// The per-channel arrays of the two kernels.
struct Channels {
  explicit Channels(const Groups& groups)
      : shape(groups.shape),
        first(shape.samples * shape.channels),
        second(first.size()),
        centres(first.size()),
        input_scales(first.size()),
        gradient_scales(first.size()),
        shifts(first.size()) {}

  void sum(Isa isa, const at::Tensor& x, const at::Tensor& gradient) {
    kernels::run(isa, kernels::ChannelSums{shape, array_of(x), array_of(gradient), centres.data(),
                                           first.data(), second.data()});
  }

  at::Tensor affine(Isa isa, const at::Tensor& x, const at::Tensor& gradient) const {
    at::Tensor output = at::empty(x.sizes(), x.options(), kChannelsLast);
    kernels::run(isa, kernels::ChannelAffine{shape, array_of(x), array_of(gradient), centres.data(),
                                             input_scales.data(), gradient_scales.data(),
                                             shifts.data(), mutable_array_of(output)});
    return output;
  }

  kernels::ChannelShape shape;
  std::vector<double> first, second;
  std::vector<float> centres, input_scales, gradient_scales, shifts;
};

struct Normalised {
  at::Tensor output, means, inverses;
  std::vector<double> variances;
};

Normalised normalise(Isa isa, const Groups& groups, const at::Tensor& x, const float* weight,
                     const float* bias, double eps) {
  Channels channels(groups);
  channels.sum(isa, x, {});
  Normalised result{{}, new_floats({groups.total()}), new_floats({groups.total()}), {}};
  float* const means = mutable_floats(result.means);
  float* const inverses = mutable_floats(result.inverses);
  for (int64_t group = 0; group < groups.total(); ++group) {
    double mean = 0;
    groups.for_each_channel(group, [&](int64_t entry, int64_t) { mean += channels.first[entry]; });
    mean /= static_cast<double>(groups.width());
    double squares = 0;
    groups.for_each_channel(group, [&](int64_t entry, int64_t) {
      const double offset = channels.first[entry] - mean;
      squares += channels.second[entry] + offset * offset * static_cast<double>(groups.shape.rows);
    });
    const double variance = result.variances.emplace_back(squares / groups.elements());
    means[group] = static_cast<float>(mean);
    inverses[group] = static_cast<float>(1 / std::sqrt(variance + eps));
    groups.for_each_channel(group, [&](int64_t entry, int64_t channel) {
      channels.centres[entry] = means[group];
      channels.input_scales[entry] = inverses[group] * (weight ? weight[channel] : 1);
      channels.shifts[entry] = bias ? bias[channel] : 0;
    });
  }
  result.output = channels.affine(isa, x, {});
  return result;
}

/// With n the normalised group and g = dy weight: dx = (g - mean(g) - n mean(g n)) inverse.
Three differentiate(Isa isa, const Groups& groups, const at::Tensor& gradient, const at::Tensor& x,
                    const float* weight, const float* means, const float* inverses,
                    std::array<bool, 3> wanted) {
  const at::Tensor upstream = gradient.contiguous(kChannelsLast);
  Channels channels(groups);
  for (int64_t group = 0; group < groups.total(); ++group) {
    groups.for_each_channel(
        group, [&](int64_t entry, int64_t) { channels.centres[entry] = means[group]; });
  }
  channels.sum(isa, x, upstream);

  const at::Tensor dw = new_floats({groups.shape.channels}).zero_();
  const at::Tensor db = new_floats({groups.shape.channels}).zero_();
  float* const weight_sums = mutable_floats(dw);
  float* const bias_sums = mutable_floats(db);
  for (int64_t group = 0; group < groups.total(); ++group) {
    const double inverse = inverses[group];
    double g_mean = 0;
    double gn_mean = 0;
    groups.for_each_channel(group, [&](int64_t entry, int64_t channel) {
      const double share = (weight ? weight[channel] : 1) / groups.elements();
      g_mean += share * channels.first[entry];
      gn_mean += share * channels.second[entry] * inverse;
      weight_sums[channel] += static_cast<float>(channels.second[entry] * inverse);
      bias_sums[channel] += static_cast<float>(channels.first[entry]);
    });
    groups.for_each_channel(group, [&](int64_t entry, int64_t channel) {
      channels.gradient_scales[entry] = inverses[group] * (weight ? weight[channel] : 1);
      channels.input_scales[entry] = static_cast<float>(-gn_mean * inverse * inverse);
      channels.shifts[entry] = static_cast<float>(-g_mean * inverse);
    });
  }
  return {wanted[0] ? channels.affine(isa, x, upstream) : at::Tensor(),
          wanted[1] ? dw : at::Tensor(), wanted[2] ? db : at::Tensor()};
}

bool channel_norm_agrees(Isa isa) {
  using runtime::sample;
  const at::Tensor x = sample({3, 19, 3, 3});
  const at::Tensor upstream = sample(x.sizes(), 1);
  const at::Tensor weight = sample({19}, 2);
  const at::Tensor last = x.contiguous(kChannelsLast);
  const Groups groups = Groups::of_batch(x);
  const Three expected = at::native_batch_norm(x, weight, weight, {}, {}, true, 0, 1e-5);
  const auto& [output, means, inverses] = expected;
  const Normalised ours = normalise(isa, groups, last, floats(weight), floats(weight), 1e-5);
  return nearly_equal({ours.output, ours.means, ours.inverses}, expected) &&
         nearly_equal(differentiate(isa, groups, upstream, last, floats(weight), floats(means),
                                    floats(inverses), kAllWanted),
                      at::native_batch_norm_backward(upstream, x, weight, {}, {}, means, inverses,
                                                     true, 1e-5, kAllWanted));
}

// On every CPU, since torch's channels-last norms lose digits when the mean is large.
constinit const runtime::KernelChoice kChannelNormChoice("channel norm", &channel_norm_agrees);

/// The build to run, or why not. Each of `per_channel`, of which the weight is first, may be
/// absent.
Routed<Isa> admit(const at::Tensor& x, std::initializer_list<Optional> per_channel) {
  // Only with an fp32 weight does torch give a 16-bit input fp32 statistics.
  if (!is_plain_float_or_half(x) || (is_half(x) && !or_undefined(*per_channel.begin()).defined())) {
    return kNotPlainFloat;
  }
  if (x.dim() != 4 || x.numel() == 0 || !x.is_contiguous(kChannelsLast)) {
    return Declined{"not channels-last"};
  }
  for (const Optional& operand : per_channel) {
    if (!is_absent_or_vector(or_undefined(operand), x.size(1))) return kNotPlainFloat;
  }
  const std::optional<Isa> isa = kChannelNormChoice.get();
  if (!isa) return kNoKernel;
  return *isa;
}

/// The format of torch's BatchNorm, for an input that may fit both.
at::MemoryFormat batch_format(const at::Tensor& x) {
  return x.is_contiguous() ? at::MemoryFormat::Contiguous : kChannelsLast;
}

constexpr Declined kRunningStatistics{"it uses its running statistics"};

Routed<Three> batch_norm(const at::Tensor& x, const Optional& weight, const Optional& bias,
                         const Optional& running_mean, const Optional& running_variance,
                         bool training, double momentum, double eps) {
  if (!training) return kRunningStatistics;
  const Routed<Isa> isa = admit(x, {weight, bias, running_mean, running_variance});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  const Groups groups = Groups::of_batch(x);
  const Normalised result = normalise(std::get<Isa>(isa), groups, x, floats(or_undefined(weight)),
                                      floats(or_undefined(bias)), eps);

  const auto track = [&](const Optional& running, const auto& value_of) {
    float* const values = mutable_floats(or_undefined(running));
    for (int64_t c = 0; values && c < groups.count; ++c) {
      values[c] = static_cast<float>(momentum * value_of(c) + (1 - momentum) * values[c]);
    }
  };
  const double unbiased = groups.elements() / (groups.elements() - 1);
  track(running_mean, [means = floats(result.means)](int64_t c) { return means[c]; });
  track(running_variance, [&](int64_t c) { return result.variances[c] * unbiased; });
  return Three{with_strides_of(batch_format(x), result.output), result.means, result.inverses};
}

Routed<Three> backward(const Groups& groups, at::MemoryFormat format, Isa isa,
                       const at::Tensor& gradient, const at::Tensor& x, const Optional& weight,
                       const at::Tensor& means, const at::Tensor& inverses,
                       std::array<bool, 3> wanted) {
  if (!plain_and_alike(gradient, x) || !plain_floats(means, inverses) ||
      gradient.sizes() != x.sizes() || !is_absent_or_vector(means, groups.total()) ||
      !is_absent_or_vector(inverses, groups.total())) {
    return kNotPlainFloat;
  }
  const auto [dx, dw, db] = differentiate(isa, groups, gradient, x, floats(or_undefined(weight)),
                                          floats(means), floats(inverses), wanted);
  return Three{with_strides_of(format, dx), dw, db};
}

Routed<Three> batch_norm_backward(const at::Tensor& gradient, const at::Tensor& x,
                                  const Optional& weight, const Optional& /*running_mean*/,
                                  const Optional& /*running_variance*/, const Optional& means,
                                  const Optional& inverses, bool training, double /*eps*/,
                                  std::array<bool, 3> wanted) {
  if (!training) return kRunningStatistics;
  const Routed<Isa> isa = admit(x, {weight});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  return backward(Groups::of_batch(x), batch_format(x), std::get<Isa>(isa), gradient, x, weight,
                  or_undefined(means), or_undefined(inverses), wanted);
}

at::MemoryFormat group_format(const at::Tensor& x) {
  return x.is_contiguous() ? x.suggest_memory_format() : kChannelsLast;
}

bool divides_channels(const at::Tensor& x, const c10::SymInt& samples, const c10::SymInt& channels,
                      int64_t count) {
  return samples == x.size(0) && channels == x.size(1) && count > 0 && x.size(1) % count == 0;
}

Routed<Three> group_norm(const at::Tensor& x, const Optional& weight, const Optional& bias,
                         const c10::SymInt& samples, const c10::SymInt& channels,
                         const c10::SymInt& /*pixels*/, int64_t count, double eps) {
  const Routed<Isa> isa = admit(x, {weight, bias});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  if (!divides_channels(x, samples, channels, count)) return kUnusualShape;
  const Normalised result =
      normalise(std::get<Isa>(isa), Groups::of_samples(x, count), x, floats(or_undefined(weight)),
                floats(or_undefined(bias)), eps);
  return Three{with_strides_of(group_format(x), result.output),
               result.means.resize_({x.size(0), count}),
               result.inverses.resize_({x.size(0), count})};
}

Routed<Three> group_norm_backward(const at::Tensor& gradient, const at::Tensor& x,
                                  const at::Tensor& means, const at::Tensor& inverses,
                                  const Optional& weight, const c10::SymInt& samples,
                                  const c10::SymInt& channels, const c10::SymInt& /*pixels*/,
                                  int64_t count, std::array<bool, 3> wanted) {
  const Routed<Isa> isa = admit(x, {weight});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  if (!divides_channels(x, samples, channels, count)) return kUnusualShape;
  return backward(Groups::of_samples(x, count), group_format(x), std::get<Isa>(isa), gradient, x,
                  weight, means, inverses, wanted);
}

const Route<at::_ops::native_batch_norm, &batch_norm> kBatchNorm;
const Route<at::_ops::native_batch_norm_backward, &batch_norm_backward> kBatchNormBackward;
const Route<at::_ops::native_group_norm, &group_norm> kGroupNorm;
const Route<at::_ops::native_group_norm_backward, &group_norm_backward> kGroupNormBackward;

}  // namespace
}  // namespace stoker::ops
