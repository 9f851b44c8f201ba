#include "stoker/kernels/channelwise.h"
#include "stoker/kernels/cpu/channel_chunks.h"

namespace stoker::kernels {
namespace {

template <class Element>
[[gnu::flatten]] void sum_rows(const ChannelTotals job, const ChannelChunk chunk, float* sums) {
  const Element* const x = job.input.as<Element>();
  const Element* const factor = job.factor.as<Element>();
  chunk.for_each_strip([&](const Strip strip) {
    Vec sum{};
    const auto add_value = [&](int64_t at) { sum += load(x + at, strip.count); };
    const auto add_product = [&](int64_t at) {
      sum += rounded_product<Element>(load(x + at, strip.count) * load(factor + at, strip.count));
    };
    factor ? strip.for_each_row(add_product, x, factor) : strip.for_each_row(add_value, x);
    add_to(sums + strip.column, sum);
  });
}

template <class Element>
[[gnu::flatten]] void gate_rows(const ChannelGate job, const ChannelChunk chunk) {
  const Element* const x = job.input.as<Element>();
  Element* const output = job.output.as<Element>();
  chunk.for_each_strip([&](const Strip strip) {
    const int64_t entry = chunk.entry + strip.column;
    const Vec gate = load(job.gates.as<Element>() + entry, strip.count);
    const Vec offset = job.offsets ? load(job.offsets.as<Element>() + entry, strip.count) : Vec{};
    strip.for_each_row(
        [&](int64_t at) {
          const Vec product = load(x + at, strip.count) * gate;
          store(output + at, job.offsets ? rounded_product<Element>(product) + offset : product,
                strip.count);
        },
        x, output);
  });
}

}  // namespace

template <>
void ChannelTotals::run<kIsa>() const {
  const auto fill = [&](const ChannelChunk& chunk, ChannelChunks::Sums* sums) {
    with_float_or_half(input.format,
                       [&]<class Element> { sum_rows<Element>(*this, chunk, sums[0]); });
  };
  const ChunkSums parts(shape, 1);
  for_each_task(parts.chunks().count(), [&](int64_t index) { parts.fill(index, fill); });
  parts.merge(adding_into(totals));
}

template <>
void ChannelGate::run<kIsa>() const {
  ChannelChunks(shape).for_each([&](const ChannelChunk& chunk) {
    with_float_or_half(input.format, [&]<class Element> { gate_rows<Element>(*this, chunk); });
  });
}

}  // namespace stoker::kernels
