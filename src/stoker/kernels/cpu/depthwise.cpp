// A task takes some rows and some channels. In backward it makes both gradients of a row together,
// so that the output's gradient comes from memory once.

#include <algorithm>
#include <utility>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/channel_chunks.h"
#include "stoker/kernels/cpu/depthwise_rows.h"
#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/image_source.h"
#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

using namespace depthwise;

// A workspace holds the input's ring, the gradient's, and a row of results.
constexpr int64_t kGradientRing = Depthwise::kMaxKeptFloats;
constexpr int64_t kResultRow = 2 * Depthwise::kMaxKeptFloats;
static_assert(kResultRow + Depthwise::kMaxKeptFloats <= kWorkspaceFloats);

/// A task is one block of channels in a share of the rows, which is whole bands of the result. It
/// depends on the shape alone, since each share has its own part of the weight's gradient.
struct TaskSplit {
  TaskSplit(const ChannelShape& result, const ConvolutionShape& shape)
      : chunks(result), shares(std::min(chunks.bands(), kMaxShares)) {
    // Each share computes the rows around it again.
    while (shares > 1 && shares * shape.y.kernel > 2 * shape.samples * shape.y.output) shares /= 2;
  }

  int64_t tasks() const { return shares * chunks.blocks(); }
  int64_t share_of(int64_t task) const { return task / chunks.blocks(); }
  Range channels_of(int64_t task) const { return chunks.channels_of(task % chunks.blocks()); }
  Range rows_of(int64_t task, int64_t rows) const {
    return Range::share(share_of(task), shares, rows);
  }

  static constexpr int64_t kMaxShares = 64;

  ChannelChunks chunks;
  int64_t shares;
};

/// Hands a task's chunks to a norm's sums, if there are any, as their rows are finished.
class FinishedRows {
 public:
  FinishedRows(const std::optional<NormSums>& sums, const TaskSplit& split, int64_t task)
      : sums_(sums),
        block_(task % split.chunks.blocks()),
        band_(split.rows_of(task, split.chunks.bands()).first) {}

  void add(int64_t row) {
    if (!sums_) return;
    const ChannelChunks& chunks = sums_->chunks();
    if ((row + 1) * chunks.shape().line == chunks.rows_of(band_).end())
      sums_->add(band_++ * chunks.blocks() + block_);
  }

 private:
  const std::optional<NormSums>& sums_;
  int64_t block_, band_;
};

/// One task's view of an operand. Rows that must be computed or widened go into a ring.
class LineBuffer {
 public:
  LineBuffer(const ImageSource& source, const ConvolutionShape& shape, int64_t width,
             Range channels, float* ring)
      : source_(source),
        channels_(channels),
        width_(width),
        row_floats_(width * shape.input_channels),
        ring_(ring),
        held_(source.is_read_in_place() ? 0 : Depthwise::rows_kept(shape), -1) {}

  const float* images() const { return held_.empty() ? source_.memory(0)[0].as<float>() : ring_; }
  int64_t row_mask() const { return std::ssize(held_) - 1; }

  const float* row(int64_t index) {
    const int64_t slot = index & row_mask();
    if (!held_.empty() && std::exchange(held_[slot], index) != index) {
      source_.make({index * width_, width_}, channels_, ring_ + slot * row_floats_);
    }
    newest_ = std::max(newest_, index);
    return images() + slot * row_floats_;
  }

  /// The rows after those that have been asked for, in one of the arrays that they come from.
  Upcoming upcoming(int array, int64_t rows) const {
    return {source_.memory((newest_ + 1) * width_)[array], rows * width_};
  }

 private:
  ImageSource source_;
  Range channels_;
  int64_t width_, row_floats_;
  float* ring_;
  std::vector<int64_t> held_;
  int64_t newest_ = 0;
};

template <class Filter>
class DepthwiseRunner {
 public:
  explicit DepthwiseRunner(const Depthwise& job)
      : job_(job),
        y_(job.shape.y),
        x_(job.shape.x),
        channels_(job.shape.input_channels),
        padded_(round_up(channels_, 16)),
        size_(job.shape.taps() * padded_),
        taps_(allocate_floats(size_)),
        down_(TapTable::of_outputs(y_)) {
    if (job.output || job.input_gradient) {
      const int64_t taps = job.shape.taps();
      pack(Operand{job.weight, 1, taps}, taps, channels_, taps_.get(), padded_);
    }
  }

  void forward() const {
    const TaskSplit split(job_.shape.outputs(), job_.shape);
    const TapTable across = TapTable::of_outputs(x_);
    const std::optional<NormSums> moments = sums_for(job_.output_moments);
    const ImageTarget output{job_.output, channels_};
    for_each_task(split.tasks(), [&](int64_t task) {
      const Range channels = split.channels_of(task);
      const Range rows = split.rows_of(task, job_.shape.samples * y_.output);
      LineBuffer input = input_lines(channels);
      FinishedRows finished(moments, split, task);
      for (int64_t row = rows.first; row < rows.end(); ++row) {
        Row from = from_input(input, row, channels);
        const Range pixels{row * x_.output, x_.output};
        from.upcoming[1] = {output.memory(pixels.end()), pixels.count};
        output.write(pixels, channels, workspace() + kResultRow, [&](float* result) {
          Filter::template filter<false>(from, across, taps_.get(), job_.bias, result);
        });
        finished.add(row);
      }
    });
    if (moments) moments->finish();
  }

  void backward() const {
    const TaskSplit split(job_.shape.inputs(), job_.shape);
    const TapTable up = TapTable::of_inputs(y_);
    const TapTable across = TapTable::of_inputs(x_);
    const auto parts = allocate_floats(job_.weight_gradient ? split.shares * size_ : 0);
    const std::optional<NormSums> sums = sums_for(job_.input_sums);
    const ImageTarget input_gradient{job_.input_gradient, channels_};
    for_each_task(split.tasks(), [&](int64_t task) {
      const Range channels = split.channels_of(task);
      const Range outputs = split.rows_of(task, job_.shape.samples * y_.output);
      const Range inputs =
          split.rows_of(task, job_.input_gradient ? job_.shape.samples * y_.input : 0);
      LineBuffer input = input_lines(channels);
      LineBuffer gradient(ImageSource::gradient_of(job_), job_.shape, x_.output, channels,
                          workspace() + kGradientRing);
      FinishedRows finished(sums, split, task);
      float* const part =
          job_.weight_gradient ? parts.get() + split.share_of(task) * size_ : nullptr;
      for (int64_t start = 0; part && start < size_; start += padded_) {
        std::fill_n(part + start + channels.first, round_up(channels.count, kLanes), 0.0F);
      }
      // Rows of both kinds advance together.
      const int64_t steps = std::max<int64_t>(outputs.count, 1);
      for (int64_t step = 0; step < steps; ++step) {
        if (part && step < outputs.count) {
          Row from = from_input(input, outputs.first + step, channels);
          const float* const upstream = gradient.row(outputs.first + step);
          from.upcoming[1] = gradient.upcoming(1, 1);
          Filter::correlate(from, upstream, part);
        }
        const Range beside = Range::share(step, steps, inputs.count);
        for (int64_t i = beside.first; i < beside.end(); ++i) {
          const int64_t row = inputs.first + i;
          const Range pixels{row * x_.input, x_.input};
          Row from_gradient =
              from(gradient, row / y_.input * y_.output, x_.output, up[row % y_.input], channels);
          from_gradient.upcoming[0] = {input_gradient.memory(pixels.end()), pixels.count};
          if (i + 1 == beside.end()) from_gradient.upcoming[1] = gradient.upcoming(0, 1);
          input_gradient.write(pixels, channels, workspace() + kResultRow, [&](float* result) {
            Filter::template filter<true>(from_gradient, across, taps_.get(), nullptr, result);
          });
          finished.add(row);
        }
      }
    });
    if (sums) sums->finish();
    if (job_.weight_gradient) add_shares(parts.get(), split.shares);
  }

 private:
  LineBuffer input_lines(Range channels) const {
    return {ImageSource::input_of(job_), job_.shape, x_.input, channels, workspace()};
  }

  Row from(LineBuffer& lines, int64_t top, int64_t width, std::span<const TapTable::Entry> entries,
           Range channels) const {
    for (const TapTable::Entry entry : entries) lines.row(top + entry.position);
    return {x_,    channels, channels_, lines.images(), top, lines.row_mask(),
            width, entries,  padded_};
  }

  Row from_input(LineBuffer& input, int64_t row, Range channels) const {
    Row result =
        from(input, row / y_.output * y_.input, x_.input, down_[row % y_.output], channels);
    result.upcoming[0] = input.upcoming(0, y_.stride);
    return result;
  }

  void add_shares(float* parts, int64_t shares) const {
    const int64_t taps = job_.shape.taps();
    for_each_row(divide_up(channels_, kLanes), shares * taps * kLanes, [&](int64_t i) {
      const Range channels = Range::chunk(i, kLanes, channels_);
      float* const first = parts + channels.first;
      for (int64_t share = 1; share < shares; ++share) {
        for (int64_t at = 0; at < size_; at += padded_) {
          store(first + at, load(first + at) + load(first + share * size_ + at));
        }
      }
      transpose<false>(first, padded_, taps, channels.count,
                       job_.weight_gradient + channels.first * taps, taps);
    });
  }

  const Depthwise& job_;
  Axis y_, x_;
  int64_t channels_, padded_, size_;
  std::shared_ptr<float> taps_;
  TapTable down_;
};

template <class Filter>
void run_with(const Depthwise& job) {
  const DepthwiseRunner<Filter> runner(job);
  if (job.output) runner.forward();
  if (job.input_gradient || job.weight_gradient) runner.backward();
}

/// The zeros that fill a short block would turn an infinite input into NaN at taps that it misses.
void confine_infinities(Depthwise job) {
  Vec zeros{};
  for_each_vector(0, job.shape.depth(), [&](int64_t i, int64_t count) {
    zeros += load(job.weight_gradient + i, count) * 0.0F;
  });
  if (sum_of_lanes(zeros) == 0) return;
  job.input_gradient = {};
  job.input_sums = nullptr;
  DepthwiseRunner<AnyFilter>(job).backward();
}

template <int Width>
void run_with_width(const Depthwise& job) {
  job.shape.x.stride == 1 ? run_with<FixedFilter<Width, 1>>(job)
                          : run_with<FixedFilter<Width, 2>>(job);
  if (job.weight_gradient) confine_infinities(job);
}

}  // namespace

template <>
void Depthwise::run<kIsa>() const {
  switch (shape.x.dilation == 1 && shape.x.stride <= 2 ? shape.x.kernel : 0) {
    case 3: return run_with_width<3>(*this);
    case 5: return run_with_width<5>(*this);
    case 7: return run_with_width<7>(*this);
    default: return run_with<AnyFilter>(*this);
  }
}

}  // namespace stoker::kernels
