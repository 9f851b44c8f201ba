// The filters are packed once. A task takes its pixels a chunk at a time, and multiplies each chunk
// where it lies, or gathers its patches into the cache first.

#include <algorithm>
#include <bit>
#include <optional>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/channel_chunks.h"
#include "stoker/kernels/cpu/image_source.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/streamed_tile.h"

namespace stoker::kernels {
namespace {

using namespace streamed;

constexpr int64_t kChunk = 64;
static_assert(3 * kChunk * Streamed::kMaxDepth + Streamed::kMaxRowFloats <= kWorkspaceFloats);

/// A chunk's patches start the workspace. Its outputs or their gradient come next.
float* scratch_for_outputs(const ConvolutionShape& shape) {
  return workspace() + kChunk * round_up(shape.depth(), 16);
}

float* scratch_for_input_gradient(const ConvolutionShape& shape) {
  return scratch_for_outputs(shape) + kChunk * round_up(shape.output_channels, 16);
}

/// A matmul's right operand, in panels as wide as a tile.
class PackedWeights {
 public:
  PackedWeights(const Operand& from, int64_t depth, int64_t columns)
      : depth_(depth),
        columns_(columns),
        memory_(allocate_floats(depth * round_up(columns, kLanes))) {
    for_each_row(panels_in(columns), depth * kVectors * kLanes, [&](int64_t index) {
      const Range panel = panel_of(index, columns);
      pack(from.from(0, panel.first), depth, panel.count, memory_.get() + panel.first * depth,
           round_up(panel.count, kLanes));
    });
  }

  /// Runs `whole`, which lacks what this knows of b.
  void multiply_into(TileMatmul whole, Prefetcher& prefetcher) const {
    whole.depth = depth_;
    for (int64_t index = 0; index < panels_in(columns_); ++index) {
      const Range panel = panel_of(index, columns_);
      whole.b = memory_.get() + panel.first * depth_;
      whole.b_stride = round_up(panel.count, kLanes);
      multiply_panel<false>(whole, panel, prefetcher);
    }
  }

 private:
  int64_t depth_, columns_;
  std::shared_ptr<float> memory_;
};

/// In the workspace, as rows of whole vectors.
Matrix gathered(const Streamed& job, Range pixels) {
  const int64_t depth = job.shape.depth();
  const int64_t stride = round_up(depth, kLanes);
  // What lies beyond a row is multiplied too, and would be slow if it were subnormal.
  for (int64_t row = 1; depth < stride && row <= pixels.count; ++row) {
    store(workspace() + row * stride - kLanes, Vec{});
  }
  gather_patches(job.shape, job.input, pixels, workspace(), stride);
  return {workspace(), stride};
}

/// The arrays of the chunk after this one.
void expect_next(Prefetcher& prefetcher, const ImageSource& source, Range chunk, int64_t channels) {
  for (const Array array : source.memory(chunk.end())) {
    if (array) prefetcher.expect(array, chunk.count * channels);
  }
}

/// Calls `work(chunk)` for near-equal chunks of the pixels.
void for_each_pixel_chunk(Range pixels, const auto& work) {
  const int64_t chunks = divide_up(pixels.count, kChunk);
  const int64_t size = round_up(divide_up(pixels.count, chunks), kRows);
  for (int64_t first = pixels.first; first < pixels.end(); first += size) {
    work(Range{first, std::min(size, pixels.end() - first)});
  }
}

void make_output(const Streamed& job) {
  const ConvolutionShape& shape = job.shape;
  const int64_t depth = shape.depth();
  const int64_t filters = shape.output_channels;
  const PackedWeights weights(Operand{job.weight, 1, depth}, depth, filters);
  const ImageSource input = ImageSource::input_of(job);
  const ImageTarget output{job.output, filters};
  const auto make = [&](Range pixels) {
    for_each_pixel_chunk(pixels, [&](Range chunk) {
      Prefetcher prefetcher(steps_in(chunk.count, filters, depth));
      if (shape.is_pointwise()) expect_next(prefetcher, input, chunk, depth);
      prefetcher.expect(output.memory(chunk.end()), chunk.count * filters);
      const Matrix patches = shape.is_pointwise() ? Matrix{input.pixels(chunk, workspace()), depth}
                                                  : gathered(job, chunk);
      output.write(chunk, {0, filters}, scratch_for_outputs(shape), [&](float* to) {
        weights.multiply_into(
            {.rows = chunk.count, .a = patches, .c = to, .c_stride = filters, .addend = job.bias},
            prefetcher);
      });
    });
  };
  if (const std::optional<NormSums> moments = sums_for(job.output_moments)) {
    for_each_task(moments->chunks().bands(), [&](int64_t band) {
      make(moments->chunks().rows_of(band));
      moments->add_band(band);
    });
    return moments->finish();
  }
  const int64_t pixels = shape.output_pixels();
  const int64_t grain = std::min(round_up(rows_per_task(depth + filters), kChunk),
                                 round_up(divide_up(pixels, 4 * thread_count()), kRows));
  parallel_for(pixels, grain, [&](int64_t begin, int64_t end) { make({begin, end - begin}); });
}

/// A row of the input's gradient at a time. Rows of taps are summed by the matmul, and then columns
/// of taps from its result.
void spread_gradient(const Streamed& job) {
  const auto& [samples, channels, filters, y, x] = job.shape;
  const int64_t run = x.kernel * channels;
  std::vector<PackedWeights> weights;
  weights.reserve(y.kernel);
  for (int64_t tap = 0; tap < y.kernel; ++tap) {
    weights.emplace_back(Operand{job.weight.from(tap * run), job.shape.depth()}, filters, run);
  }
  const TapTable up = TapTable::of_inputs(y);
  const TapTable across = TapTable::of_inputs(x);
  const ConvolutionShape shape = job.shape;
  const ImageSource gradient = ImageSource::gradient_of(job);
  const int64_t grain = gradient.is_read_in_place() ? x.output : kChunk;
  for_each_row(samples * y.input, x.output * (run + filters), [&](int64_t row) {
    const int64_t width = shape.x.output;
    const int64_t inputs = shape.input_channels;
    const MutableArray result = job.input_gradient.from(row * shape.x.input * inputs);
    TileMatmul sums{.c = workspace(), .c_stride = round_up(run, kLanes)};
    float* const scratch = sums.c + width * sums.c_stride;
    const auto entries = up[row % shape.y.input];
    Prefetcher prefetcher(steps_in(width, run, shape.output_channels) * std::ssize(entries) + 1);
    prefetcher.expect(result, shape.x.input * inputs);
    for (const auto [y_from, y_tap] : entries) {
      const int64_t first = (row / shape.y.input * shape.y.output + y_from) * width;
      for (int64_t left = 0; left < width; left += grain) {
        TileMatmul part = sums.rows_from(left, std::min(grain, width - left));
        part.a = {gradient.pixels({first + left, part.rows}, scratch), shape.output_channels};
        weights[y_tap].multiply_into(part, prefetcher);
      }
      sums.accumulate();
    }
    with_float_or_half(result.format, [&]<class Element> {
      Element* const to = result.as<Element>();
      if (entries.empty()) return void(std::fill_n(to, shape.x.input * inputs, Element{}));
      for (int64_t column = 0; column < shape.x.input; ++column) {
        const auto columns = across[column];
        for_each_vector(0, inputs, [&](int64_t c, int64_t count) {
          Vec sum{};
          for (const auto [x_from, x_tap] : columns) {
            sum += load(sums.c + x_from * sums.c_stride + x_tap * inputs + c, count);
          }
          store(to + column * inputs + c, sum, count);
        });
      }
    });
  });
}

/// The weight's gradient, and that of a pointwise layer's input. The pixels are cut into parts by
/// the shape alone, and the parts' sums are added afterwards.
void differentiate_by_parts(const Streamed& job) {
  constexpr int64_t kMaxParts = 64;
  const ConvolutionShape& shape = job.shape;
  const int64_t depth = shape.depth();
  const int64_t filters = shape.output_channels;
  const int64_t size = filters * depth;
  const int64_t stride = round_up(size, 16);
  // A part's sums are to cost little beside its pixels.
  const int64_t min_pixels = std::max(2 * kChunk, 2 * size / (filters + shape.input_channels));
  const ChannelChunks channel_chunks(shape.is_pointwise() ? shape.inputs() : shape.outputs());
  const auto parts = static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      shape.output_pixels() / min_pixels, 1, std::min(kMaxParts, channel_chunks.bands()))));
  const auto sums = allocate_floats(job.weight_gradient ? parts * stride : 0);
  const ImageSource input = ImageSource::input_of(job);
  const ImageSource gradient = ImageSource::gradient_of(job);
  const ImageTarget input_gradient{job.input_gradient, depth};
  std::optional<PackedWeights> weights;
  if (job.input_gradient && shape.is_pointwise()) {
    weights.emplace(Operand{job.weight, depth}, filters, depth);
  }

  const auto differentiate = [&](Range pixels, float* part, bool is_first) {
    for_each_pixel_chunk(pixels, [&](Range chunk) {
      const Matrix upstream{gradient.pixels(chunk, scratch_for_outputs(shape)), filters};
      Prefetcher prefetcher((weights ? steps_in(chunk.count, depth, filters) : 0) +
                            (job.weight_gradient ? steps_in(filters, depth, chunk.count) : 0));
      expect_next(prefetcher, gradient, chunk, filters);
      if (job.weight_gradient && shape.is_pointwise()) expect_next(prefetcher, input, chunk, depth);
      if (weights) {
        prefetcher.expect(input_gradient.memory(chunk.end()), chunk.count * depth);
        input_gradient.write(chunk, {0, depth}, scratch_for_input_gradient(shape), [&](float* to) {
          weights->multiply_into({.rows = chunk.count, .a = upstream, .c = to, .c_stride = depth},
                                 prefetcher);
        });
      }
      if (!job.weight_gradient) return;
      // Rows are read up to whole vectors, which a tensor's last few may not have.
      const bool is_readable =
          !input.is_read_in_place() || (shape.output_pixels() - chunk.end()) * depth >= kLanes;
      const Matrix patches = shape.is_pointwise() && is_readable
                                 ? Matrix{input.pixels(chunk, workspace()), depth}
                                 : gathered(job, chunk);
      TileMatmul own{.rows = filters,
                     .depth = chunk.count,
                     .a = upstream.transposed(),
                     .b_stride = patches.row_stride,
                     .c = part,
                     .c_stride = depth};
      if (!is_first || chunk.first > pixels.first) own.accumulate();
      for (int64_t index = 0; index < panels_in(depth); ++index) {
        const Range panel = panel_of(index, depth);
        own.b = patches.data + panel.first;
        multiply_panel<true>(own, panel, prefetcher);
      }
    });
  };
  const std::optional<NormSums> input_sums = sums_for(job.input_sums);
  for_each_task(parts, [&](int64_t part) {
    const Range bands = Range::share(part, parts, channel_chunks.bands());
    for (int64_t band = bands.first; band < bands.end(); ++band) {
      differentiate(channel_chunks.rows_of(band), sums.get() + part * stride, band == bands.first);
      if (input_sums) input_sums->add_band(band);
    }
  });
  if (input_sums) input_sums->finish();
  if (job.weight_gradient) add_parts(sums.get(), parts, stride, size, job.weight_gradient);
}

}  // namespace

template <>
void Streamed::run<kIsa>() const {
  if (output) make_output(*this);
  if (input_gradient && !shape.is_pointwise()) spread_gradient(*this);
  if (weight_gradient || (input_gradient && shape.is_pointwise())) differentiate_by_parts(*this);
}

}  // namespace stoker::kernels
