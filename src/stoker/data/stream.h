#pragma once

// Batches that can only be read in order. Resuming reads the pass again up to its position.

#include "stoker/data/batches.h"

namespace stoker {

/// Gives one pass's batches, and then nothing.
using NextBatch = std::function<std::optional<Tree>()>;

/// `open` begins a pass. It draws as it would in a plain loop. Resuming is exact if its only
/// randomness is torch's global CPU generator, and warns if it reads anything else than before.
std::shared_ptr<Batches> stream_batches(std::function<NextBatch()> open);

/// The same for a range that outlives the result, such as a LibTorch data loader. It holds trees,
/// or stacked `Example`s, which become {data, target}.
template <class Range>
  requires requires(Range& range) { range.begin(); }
std::shared_ptr<Batches> stream_batches(Range& range) {
  return stream_batches([&range]() -> NextBatch {
    return [&range, at = range.begin(), is_first = true]() mutable -> std::optional<Tree> {
      if (!std::exchange(is_first, false)) ++at;
      if (at == range.end()) return std::nullopt;
      if constexpr (requires { at->target; }) {
        return Tree{at->data, at->target};
      } else {
        return Tree(*at);
      }
    };
  });
}

}  // namespace stoker
