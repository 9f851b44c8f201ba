#include "stoker/kernels/channelwise.h"
#include "stoker/kernels/cpu/channel_chunks.h"
#include "stoker/kernels/cpu/image_source.h"
#include "stoker/kernels/cpu/nonlinearity.h"

namespace stoker::kernels {
namespace {

using Sums = ChannelChunks::Sums;

/// Given a centre in `sums[0]`, makes the next two the sums of deviations from it and of their
/// squares.
template <class Element>
[[gnu::flatten]] void sum_deviations(const Element* x, const ChannelChunk chunk, Sums* sums) {
  chunk.for_each_strip([&](const Strip strip) {
    const Vec centre = load(sums[0] + strip.column);
    Vec sum{};
    Vec squares{};
    strip.for_each_row(
        [&](int64_t at) {
          const Vec deviation = load(x + at, strip.count) - centre;
          sum += deviation;
          squares += deviation * deviation;
        },
        x);
    add_to(sums[1] + strip.column, sum);
    add_to(sums[2] + strip.column, squares);
  });
}

/// The centre is the mean of a few rows. Measured from the first, that of a constant channel is
/// exact. If it proves so far from the chunk's mean that digits were lost, the sums are taken
/// again.
template <class Element>
void sum_moments(const Element* x, const ChannelChunk chunk, Sums* sums) {
  constexpr int64_t kSamples = 8;
  const Element* const corner = x + chunk.start;
  for_each_vector(0, chunk.columns, [&](int64_t c, int64_t count) {
    const Vec first = load(corner + c, count);
    Vec sum{};
    for (int64_t i = 1; i < kSamples; ++i) {
      sum += load(corner + i * chunk.rows / kSamples * chunk.stride + c, count) - first;
    }
    store(sums[0] + c, first + sum * (1.0F / kSamples));
  });
  sum_deviations(x, chunk, sums);

  const float share = 1.0F / static_cast<float>(chunk.rows);
  Vec excess{};
  for (int64_t c = 0; c < chunk.columns; c += kLanes) {
    const Vec sum = load(sums[1] + c);
    excess = max(sum * sum * share - 0.75F * load(sums[2] + c), excess);
  }
  if (max_of_lanes(excess) == 0) return;
  for (int64_t c = 0; c < chunk.columns; c += kLanes) {
    add_to(sums[0] + c, load(sums[1] + c) * share);
    store(sums[1] + c, Vec{});
    store(sums[2] + c, Vec{});
  }
  sum_deviations(x, chunk, sums);
}

/// Each band's sums are moved to the first band's centre, in float64.
void merge_moments(const ChannelMoments& job, const ChunkSums& parts) {
  parts.merge([&](int64_t entry, int64_t count, const auto& for_each_band) {
    const Vec* origin = nullptr;
    DoubleSums total{};
    DoubleSums square{};
    for_each_band([&](int64_t rows, const Vec* sums) {
      if (!origin) origin = sums;
      for (int lane = 0; lane < kLanes; ++lane) {
        const double shift = double{sums[0][lane]} - (*origin)[lane];
        const double moved = sums[1][lane] + shift * static_cast<double>(rows);
        total[lane] += moved;
        square[lane] += sums[2][lane] + shift * (sums[1][lane] + moved);
      }
    });
    const double share = 1 / static_cast<double>(job.shape.rows);
    for (int lane = 0; lane < count; ++lane) {
      job.means[entry + lane] = (*origin)[lane] + total[lane] * share;
      job.squares[entry + lane] = std::max(square[lane] - total[lane] * total[lane] * share, 0.0);
    }
  });
}

template <class Element>
constexpr float kLargestStoredAsZero = 0;
template <>
constexpr float kLargestStoredAsZero<Bf16> = 0x1p-134F;
template <>
constexpr float kLargestStoredAsZero<F16> = 0x1p-25F;

/// Rounds a value to `Element`, unless storing it as an `Output` will.
template <class Element, class Output>
Vec to_be_stored(Vec value) {
  return std::is_same_v<Element, Output> ? value : as_if_stored<Element>(value);
}

/// A norm and its activation, in one strip.
template <class Element, class Activation>
class Normaliser {
 public:
  Normaliser(const Normalisation& norm, Activation activation, const ChannelChunk& chunk,
             const Strip& strip)
      : activation_(activation),
        x_(norm.input.as<Element>()),
        entry_(chunk.entry + strip.column),
        count_(strip.count),
        centre_(of_channel(norm.centres)),
        scale_(of_channel(norm.scales)),
        shift_(of_channel(norm.shifts)) {}

  Vec of_channel(const float* array) const { return load(array + entry_, count_); }
  Vec centred(int64_t at) const { return load(x_ + at, count_) - centre_; }

  /// For an array of `Output`, which is `Element` or a float that stands in for one.
  template <class Output>
  Vec value(Vec centred) const {
    const Vec y = activation_.value(normalised(centred));
    return kOnlySelects ? y : to_be_stored<Element, Output>(y);
  }

  Vec gradient(Vec centred, Vec upstream) const {
    if constexpr (std::is_same_v<Activation, nonlinearity::None>) return upstream;
    if constexpr (std::is_same_v<Activation, nonlinearity::Relu>) {
      // Only the sign of y matters, which a comparison tells without rounding it.
      const Vec y = centred * scale_ + shift_;
      return rounded_product<float>(y <= kLargestStoredAsZero<Element> ? Vec{} : upstream);
    }
    const Vec gradient = activation_.gradient(normalised(centred), upstream);
    return kOnlySelects ? rounded_product<float>(gradient) : rounded_product<Element>(gradient);
  }

 private:
  /// Such an activation makes no value that needs rounding.
  static constexpr bool kOnlySelects = std::is_same_v<Activation, nonlinearity::Relu> ||
                                       std::is_same_v<Activation, nonlinearity::Hardtanh>;

  Vec normalised(Vec centred) const {
    const Vec y = centred * scale_ + shift_;
    return std::is_same_v<Activation, nonlinearity::None> ? y : as_if_stored<Element>(y);
  }

  Activation activation_;
  const Element* x_;
  int64_t entry_, count_;
  Vec centre_, scale_, shift_;
};

// Jobs are passed by value, since a store might otherwise change them as far as a compiler knows.

template <class Element, class Activation, class Output>
[[gnu::flatten]] void apply_to_chunk(const ChannelAffine job, Activation activation,
                                     const ChannelChunk chunk, Output* output) {
  chunk.for_each_strip([&](const Strip strip) {
    const Normaliser<Element, Activation> norm(job.norm, activation, chunk, strip);
    strip.for_each_row(
        [&](int64_t at) {
          store(output + at, norm.template value<Output>(norm.centred(at)), strip.count);
        },
        job.norm.input.as<Element>(), output);
  });
}

template <class Element, class Activation>
[[gnu::flatten]] void apply_to_chunk(const ChannelGradientSums job, Activation activation,
                                     const ChannelChunk chunk, Sums* sums) {
  const Element* const upstream = job.gradient.as<Element>();
  chunk.for_each_strip([&](const Strip strip) {
    const Normaliser<Element, Activation> norm(job.norm, activation, chunk, strip);
    Vec sum{};
    Vec products{};
    strip.for_each_row(
        [&](int64_t at) {
          const Vec centred = norm.centred(at);
          const Vec g = norm.gradient(centred, load(upstream + at, strip.count));
          sum += g;
          products += g * centred;
        },
        job.norm.input.as<Element>(), upstream);
    add_to(sums[0] + strip.column, sum);
    add_to(sums[1] + strip.column, products);
  });
}

template <class Element, class Activation, class Output>
[[gnu::flatten]] void apply_to_chunk(const ChannelGradient job, Activation activation,
                                     const ChannelChunk chunk, Output* output) {
  const Element* const upstream = job.gradient.as<Element>();
  chunk.for_each_strip([&](const Strip strip) {
    const Normaliser<Element, Activation> norm(job.norm, activation, chunk, strip);
    const bool is_g_alone = !job.offsets;
    const auto factor = [&](const float* array) { return array ? norm.of_channel(array) : Vec{}; };
    const Vec gradient_scale = factor(job.gradient_scales);
    const Vec input_scale = factor(job.input_scales);
    const Vec offset = factor(job.offsets);
    strip.for_each_row(
        [&](int64_t at) {
          const Vec centred = norm.centred(at);
          const Vec g = norm.gradient(centred, load(upstream + at, strip.count));
          const Vec dx = is_g_alone ? g : g * gradient_scale + (centred * input_scale + offset);
          store(output + at, to_be_stored<Element, Output>(dx), strip.count);
        },
        job.norm.input.as<Element>(), upstream, output);
  });
}

/// `result` is the chunk's sums, or floats in place of the job's output. If absent, it is that
/// output.
void run_chunk(const auto& job, const ChannelChunk& chunk, auto*... result) {
  with_float_or_half(job.norm.input.format, [&]<class Element> {
    nonlinearity::visit(job.norm.activation, [&](auto activation) {
      if constexpr (sizeof...(result) > 0) {
        apply_to_chunk<Element>(job, activation, chunk, result...);
      } else {
        apply_to_chunk<Element>(job, activation, chunk, job.output.template as<Element>());
      }
    });
  });
}

void sum_all(const NormSums& sums) {
  for_each_task(sums.chunks().count(), [&](int64_t chunk) { sums.add(chunk); });
  sums.finish();
}

}  // namespace

inline namespace STOKER_ISA {

void ImageSource::make(Range pixels, Range channels, float* to) const {
  const int64_t start = pixels.first * stride_;
  const ChannelChunk chunk{start + channels.first, channels.first, pixels.count, channels.count,
                           stride_};
  if (norm_) return run_chunk(ChannelAffine{*norm_}, chunk, to - start);
  if (gradient_) return run_chunk(*gradient_, chunk, to - start);
  with_float_or_half(stored_.format, [&]<class Element> {
    convert_pixels(stored_.as<Element>() + start, pixels.count, channels, stride_, to);
  });
}

void NormSums::add(int64_t chunk) const {
  sums_.fill(chunk, [&](const ChannelChunk& own, Sums* sums) {
    if (gradient_) return run_chunk(*gradient_, own, sums);
    with_float_or_half(moments_->input.format, [&]<class Element> {
      sum_moments(moments_->input.as<Element>(), own, sums);
    });
  });
}

void NormSums::finish() const {
  if (moments_) return merge_moments(*moments_, sums_);
  sums_.merge(adding_into(gradient_->sums, gradient_->products));
}

}  // namespace STOKER_ISA

template <>
void ChannelMoments::run<kIsa>() const {
  sum_all(NormSums(*this));
}

template <>
void ChannelAffine::run<kIsa>() const {
  ChannelChunks(norm.shape).for_each([&](const ChannelChunk& chunk) { run_chunk(*this, chunk); });
}

template <>
void ChannelGradientSums::run<kIsa>() const {
  sum_all(NormSums(*this));
}

template <>
void ChannelGradient::run<kIsa>() const {
  ChannelChunks(norm.shape).for_each([&](const ChannelChunk& chunk) { run_chunk(*this, chunk); });
}

}  // namespace stoker::kernels
