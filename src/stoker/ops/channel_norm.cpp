#include "stoker/ops/channel_norm.h"

#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>

#include <cmath>

#include "stoker/kernels/threads.h"
#include "stoker/ops/layout.h"

namespace stoker::ops {
namespace {

thread_local UnwrittenNormGuard* unwritten_norm = nullptr;

/// Calls `work(group, entry, channel)` with each group's first entry and first channel.
void for_each_group(const ChannelGroups& groups, const auto& work) {
  constexpr int64_t kCostOfEntry = 8;  // In elements of a pass over memory.
  const int64_t width = groups.width();
  kernels::parallel_for(groups.total(), kernels::rows_per_task(kCostOfEntry * width),
                        [&](int64_t begin, int64_t end) {
                          int64_t channel = begin % groups.count * width;
                          for (int64_t group = begin; group < end; ++group, channel += width) {
                            if (channel == groups.shape.channels) channel = 0;
                            work(group, group * width, channel);
                          }
                        });
}

/// Takes the statistics of `x`, and leaves each group's variance in `variances`.
ChannelNorm measure(Isa isa, const ChannelGroups& groups, const at::Tensor& x, const float* weight,
                    const float* bias, double eps, std::vector<double>& variances,
                    const ChannelSums* known = nullptr) {
  ChannelSums moments = known ? *known : ChannelSums{};
  std::vector<double>& channel_means = moments.first;
  std::vector<double>& channel_squares = moments.second;
  if (!known) {
    channel_means.resize(groups.entries());
    channel_squares.resize(groups.entries());
    kernels::run(isa, kernels::ChannelMoments{groups.shape, array_of(x), channel_means.data(),
                                              channel_squares.data()});
  }
  ChannelNorm norm(isa, groups);
  float* const means = mutable_floats(norm.means = new_floats({groups.total()}));
  float* const inverses = mutable_floats(norm.inverses = new_floats({groups.total()}));
  variances.resize(groups.total());
  const int64_t width = groups.width();
  const double share = 1 / groups.elements();
  for_each_group(groups, [&](int64_t group, int64_t entry, int64_t channel) {
    double mean = 0;
    for (int64_t i = 0; i < width; ++i) mean += channel_means[entry + i];
    mean /= static_cast<double>(width);
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) {
      const double offset = channel_means[entry + i] - mean;
      squares +=
          channel_squares[entry + i] + offset * offset * static_cast<double>(groups.shape.rows);
    }
    variances[group] = squares * share;
    means[group] = static_cast<float>(mean);
    inverses[group] = static_cast<float>(1 / std::sqrt(variances[group] + eps));
    for (int64_t i = 0; i < width; ++i) {
      norm.centres[entry + i] = means[group];
      norm.scales[entry + i] = inverses[group] * (weight ? weight[channel + i] : 1);
      norm.shifts[entry + i] = bias ? bias[channel + i] : 0;
    }
  });
  return norm;
}

/// As much of a norm as its derivative needs, if no activation is to be undone.
ChannelNorm from_statistics(Isa isa, const ChannelGroups& groups, const at::Tensor& means,
                            const at::Tensor& inverses) {
  ChannelNorm norm(isa, groups);
  norm.means = means;
  norm.inverses = inverses;
  for_each_group(groups, [&, width = groups.width(), values = floats(means)](
                             int64_t group, int64_t entry, int64_t /*channel*/) {
    std::fill_n(&norm.centres[entry], width, values[group]);
  });
  return norm;
}

NormOutput output_by(ChannelNorm norm, const at::Tensor& x) {
  return {std::make_shared<ChannelNorm>(std::move(norm)), x};
}

Three differentiate(const NormOutput& output, const at::Tensor& upstream, const at::Tensor& weight,
                    std::array<bool, 3> wanted) {
  NormGradient gradient(output, in_format(upstream, kChannelsLast));
  const auto [dw, db] = gradient.pass_through_norm(weight);
  return {wanted[0] ? written(gradient, output.input) : at::Tensor(), wanted[1] ? dw : at::Tensor(),
          wanted[2] ? db : at::Tensor()};
}

bool channel_norm_agrees(Isa isa) {
  using runtime::sample;
  const at::Tensor x = sample({3, 19, 3, 3});
  const at::Tensor upstream = sample(x.sizes(), 1);
  const at::Tensor weight = sample({19}, 2);
  const at::Tensor last = x.contiguous(kChannelsLast);
  const Three expected = at::native_batch_norm(x, weight, weight, {}, {}, true, 0, 1e-5);
  const auto& [output, means, inverses] = expected;
  std::vector<double> variances;
  const NormOutput ours = output_by(measure(isa, ChannelGroups::of_batch(x), last, floats(weight),
                                            floats(weight), 1e-5, variances),
                                    last);
  return nearly_equal({written(ours, x), ours.norm->means, ours.norm->inverses}, expected) &&
         nearly_equal(differentiate(ours, upstream, weight, kAllWanted),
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
  // That someone has read a convolution's output must not change how its norm rounds.
  if (x.dim() != 4 || x.numel() == 0 ||
      !(x.is_contiguous(kChannelsLast) || dispatch::was_disguised(x))) {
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

at::MemoryFormat group_format(const at::Tensor& x) {
  return x.is_contiguous() ? x.suggest_memory_format() : kChannelsLast;
}

at::Tensor as_result(const at::Tensor& channels_last, at::MemoryFormat format) {
  return channels_last.defined() ? with_strides_of(format, in_format(channels_last, format))
                                 : channels_last;
}

at::Tensor output_of(ChannelNorm norm, const at::Tensor& last, at::MemoryFormat format) {
  if (!unwritten_norm || format != kChannelsLast || last.is_contiguous()) {
    return as_result(written(output_by(std::move(norm), last), last), format);
  }
  std::exchange(unwritten_norm, nullptr)->recipe =
      std::make_shared<NormOutput>(output_by(std::move(norm), ingredient(last)));
  return at::empty(last.sizes(), last.options(), kChannelsLast);
}

constexpr Declined kRunningStatistics{"it uses its running statistics"};

Routed<Three> batch_norm(const at::Tensor& x, const Optional& weight, const Optional& bias,
                         const Optional& running_mean, const Optional& running_variance,
                         bool training, double momentum, double eps) {
  if (!training) return kRunningStatistics;
  const Routed<Isa> isa = admit(x, {weight, bias, running_mean, running_variance});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  const ChannelGroups groups = ChannelGroups::of_batch(x);
  const at::Tensor last = in_format(x, kChannelsLast);
  std::vector<double> variances;
  ChannelNorm norm = measure(std::get<Isa>(isa), groups, last, floats(or_undefined(weight)),
                             floats(or_undefined(bias)), eps, variances,
                             unwritten_norm ? unwritten_norm->moments.get() : nullptr);

  const auto track = [&](const Optional& running, const auto& value_of) {
    float* const values = mutable_floats(or_undefined(running));
    for (int64_t c = 0; values && c < groups.count; ++c) {
      values[c] = static_cast<float>(momentum * value_of(c) + (1 - momentum) * values[c]);
    }
  };
  const double unbiased = groups.elements() / (groups.elements() - 1);
  track(running_mean, [&](int64_t c) { return norm.centres[c]; });
  track(running_variance, [&](int64_t c) { return variances[c] * unbiased; });
  Three result{{}, norm.means, norm.inverses};
  std::get<0>(result) = output_of(std::move(norm), last, batch_format(x));
  return result;
}

Routed<Three> backward(const ChannelGroups& groups, at::MemoryFormat format, Isa isa,
                       const at::Tensor& gradient, const at::Tensor& x, const Optional& weight,
                       const at::Tensor& means, const at::Tensor& inverses,
                       std::array<bool, 3> wanted) {
  if (!plain_and_alike(gradient, x) || !plain_floats(means, inverses) ||
      gradient.sizes() != x.sizes() || !is_absent_or_vector(means, groups.total()) ||
      !is_absent_or_vector(inverses, groups.total())) {
    return kNotPlainFloat;
  }
  const auto [dx, dw, db] = differentiate(
      output_by(from_statistics(isa, groups, means, inverses), in_format(x, kChannelsLast)),
      gradient, or_undefined(weight), wanted);
  return Three{as_result(dx, format), dw, db};
}

Routed<Three> batch_norm_backward(const at::Tensor& gradient, const at::Tensor& x,
                                  const Optional& weight, const Optional& /*running_mean*/,
                                  const Optional& /*running_variance*/, const Optional& means,
                                  const Optional& inverses, bool training, double /*eps*/,
                                  std::array<bool, 3> wanted) {
  if (!training) return kRunningStatistics;
  const Routed<Isa> isa = admit(x, {weight});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  return backward(ChannelGroups::of_batch(x), batch_format(x), std::get<Isa>(isa), gradient, x,
                  weight, or_undefined(means), or_undefined(inverses), wanted);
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
  const at::Tensor last = in_format(x, kChannelsLast);
  std::vector<double> variances;
  ChannelNorm norm =
      measure(std::get<Isa>(isa), ChannelGroups::of_samples(x, count), last,
              floats(or_undefined(weight)), floats(or_undefined(bias)), eps, variances);
  Three result{
      {}, norm.means.resize_({x.size(0), count}), norm.inverses.resize_({x.size(0), count})};
  std::get<0>(result) = output_of(std::move(norm), last, group_format(x));
  return result;
}

Routed<Three> group_norm_backward(const at::Tensor& gradient, const at::Tensor& x,
                                  const at::Tensor& means, const at::Tensor& inverses,
                                  const Optional& weight, const c10::SymInt& samples,
                                  const c10::SymInt& channels, const c10::SymInt& /*pixels*/,
                                  int64_t count, std::array<bool, 3> wanted) {
  const Routed<Isa> isa = admit(x, {weight});
  if (const auto* declined = std::get_if<Declined>(&isa)) return *declined;
  if (!divides_channels(x, samples, channels, count)) return kUnusualShape;
  return backward(ChannelGroups::of_samples(x, count), group_format(x), std::get<Isa>(isa),
                  gradient, x, weight, means, inverses, wanted);
}

const Route<at::_ops::native_batch_norm, &batch_norm> kBatchNorm;
const Route<at::_ops::native_batch_norm_backward, &batch_norm_backward> kBatchNormBackward;
const Route<at::_ops::native_group_norm, &group_norm> kGroupNorm;
const Route<at::_ops::native_group_norm_backward, &group_norm_backward> kGroupNormBackward;

}  // namespace

ChannelNorm::ChannelNorm(Isa isa, const ChannelGroups& groups)
    : isa(isa),
      groups(groups),
      centres(groups.entries()),
      scales(groups.entries()),
      shifts(groups.entries()) {}

kernels::Normalisation NormOutput::job() const {
  return {norm->groups.shape,  array_of(input),     norm->centres.data(),
          norm->scales.data(), norm->shifts.data(), activation};
}

void NormOutput::write(const at::Tensor& memory) const {
  kernels::run(norm->isa, kernels::ChannelAffine{job(), mutable_array_of(memory)});
}

kernels::ChannelGradient NormGradient::job() const {
  if (!is_of_input()) return {output.job(), array_of(upstream)};
  return {output.job(),           array_of(upstream),  {},
          gradient_scales.data(), input_scales.data(), offsets.data()};
}

void NormGradient::write(const at::Tensor& memory) const {
  kernels::ChannelGradient whole = job();
  whole.output = mutable_array_of(memory);
  kernels::run(output.norm->isa, whole);
}

/// With n the normalised group and g = dy weight: dx = (g - mean(g) - n mean(g n)) inverse.
std::pair<at::Tensor, at::Tensor> NormGradient::pass_through_norm(const at::Tensor& weight) {
  const ChannelGroups& groups = output.norm->groups;
  std::vector<double> sums = known_sums ? known_sums->first : std::vector<double>(groups.entries());
  std::vector<double> products = known_sums ? known_sums->second : sums;
  if (!known_sums) {
    kernels::run(output.norm->isa, kernels::ChannelGradientSums{output.job(), array_of(upstream),
                                                                sums.data(), products.data()});
  }

  for (auto* array : {&gradient_scales, &input_scales, &offsets}) array->resize(groups.entries());
  const float* const weights = floats(weight);
  const float* const group_inverses = floats(output.norm->inverses);
  const int64_t width = groups.width();
  const double share = 1 / groups.elements();
  for_each_group(groups, [&](int64_t group, int64_t entry, int64_t channel) {
    const double inverse = group_inverses[group];
    double g_mean = 0;
    double gn_mean = 0;
    for (int64_t i = 0; i < width; ++i) {
      const float factor = weights ? weights[channel + i] : 1;
      products[entry + i] *= inverse;
      g_mean += factor * share * sums[entry + i];
      gn_mean += factor * share * products[entry + i];
      gradient_scales[entry + i] = group_inverses[group] * factor;
    }
    std::fill_n(&input_scales[entry], width, static_cast<float>(-gn_mean * inverse * inverse));
    std::fill_n(&offsets[entry], width, static_cast<float>(-g_mean * inverse));
  });

  const auto over_samples = [channels = groups.shape.channels](std::vector<double>& terms) {
    for (int64_t entry = std::ssize(terms) - 1; entry >= channels; --entry) {
      terms[entry - channels] += terms[entry];
    }
    at::Tensor totals = new_floats({channels});
    std::copy_n(terms.begin(), channels, mutable_floats(totals));
    return totals;
  };
  return {over_samples(products), over_samples(sums)};
}

UnwrittenNormGuard::UnwrittenNormGuard() { unwritten_norm = this; }
UnwrittenNormGuard::~UnwrittenNormGuard() { unwritten_norm = nullptr; }

}  // namespace stoker::ops
