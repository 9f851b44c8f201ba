// The terms are sorted by row and cut into equal chunks. Chunks that share a row share out its
// columns, so that a row with most of the terms, as a padding token's, holds nobody up.

#include "stoker/kernels/sum_by_index.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>
#include <vector>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

struct IndexedTerm {
  uint32_t row;
  uint32_t number;
};

/// One stable pass of a radix sort, by the byte of the row at `shift`.
void sort_by_byte(int64_t count, const auto& term_at, int shift, IndexedTerm* to) {
  constexpr int64_t kTermsPerThread = 1024;
  const int64_t chunks = std::clamp<int64_t>(count / kTermsPerThread, 1, thread_count());
  std::vector<std::array<uint32_t, 256>> places(chunks);
  const auto for_each_term = [&](const auto& work) {
    for_each_task(chunks, [&](int64_t chunk) {
      const int64_t end = count * (chunk + 1) / chunks;
      for (int64_t i = count * chunk / chunks; i < end; ++i) {
        const IndexedTerm term = term_at(i);
        work(term, places[chunk][term.row >> shift & 255]);
      }
    });
  };
  for_each_term([](IndexedTerm /*term*/, uint32_t& tally) { ++tally; });
  uint32_t next = 0;
  for (int byte = 0; byte < 256; ++byte) {
    for (auto& of_chunk : places) next += std::exchange(of_chunk[byte], next);
  }
  for_each_term([to](IndexedTerm term, uint32_t& place) { to[place++] = term; });
}

/// `room` holds the terms twice over.
std::span<const IndexedTerm> sorted_terms(const SumByIndex& job, IndexedTerm* room) {
  IndexedTerm* sorted = room;
  IndexedTerm* spare = room + job.terms;
  const auto given = [indices = job.indices, rows = job.rows](int64_t i) {
    const int64_t row = indices[i] < 0 ? indices[i] + rows : indices[i];
    return IndexedTerm{static_cast<uint32_t>(row), static_cast<uint32_t>(i)};
  };
  sort_by_byte(job.terms, given, 0, sorted);
  for (int shift = 8; (job.rows - 1) >> shift > 0; shift += 8) {
    const auto so_far = [sorted](int64_t i) { return sorted[i]; };
    sort_by_byte(job.terms, so_far, shift, spare);
    std::swap(sorted, spare);
  }
  return {sorted, static_cast<size_t>(job.terms)};
}

const float* values_of(const SumByIndex& job, IndexedTerm term) {
  return job.values + (job.sources ? job.sources[term.number] : term.number) * job.value_stride;
}

/// Adds one row's terms to `Vectors` vectors of it, the last of which has `count` lanes.
template <int Vectors>
void add_vectors(const SumByIndex& job, std::span<const IndexedTerm> terms, int64_t column,
                 int64_t count) {
  const auto share = static_cast<float>(job.takes_mean ? 1.0 / terms.size() : 1.0);
  const auto lanes = [count](int v) { return v + 1 < Vectors ? kLanes : count; };
  std::array<Vec, Vectors> sums{};
  for (const IndexedTerm term : terms) {
    const float* values = values_of(job, term) + column;
    const float weight = job.weights ? job.weights[term.number] : share;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[v] += weight * load(values + v * kLanes, lanes(v));
  }
  float* const row = job.table + terms.front().row * job.width + column;
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    store(row + v * kLanes, load(row + v * kLanes, lanes(v)) + sums[v], lanes(v));
  }
}

void add_columns(const SumByIndex& job, std::span<const IndexedTerm> terms, int64_t begin,
                 int64_t end) {
  int64_t column = begin;
  for (; column + 4 * kLanes <= end; column += 4 * kLanes) {
    add_vectors<4>(job, terms, column, kLanes);
  }
  for (; column < end; column += kLanes) {
    add_vectors<1>(job, terms, column, std::min(kLanes, end - column));
  }
  if (!job.live_blocks) return;
  const int64_t start = terms.front().row * job.width;
  for (int64_t block = (start + begin) / kLiveBlock; block * kLiveBlock < start + end; ++block) {
    std::atomic_ref(job.live_blocks[block]).store(1, std::memory_order_relaxed);
  }
}

void add_chunk(const SumByIndex& job, std::span<const IndexedTerm> terms, int64_t begin,
               int64_t end) {
  constexpr int64_t kLine = 16;  // Threads share a row out by cache lines.
  constexpr int64_t kAhead = 8;
  const int64_t lines = divide_up(job.width, kLine);
  for (int64_t next = begin; next < end;) {
    if (next + kAhead < end) {
      const IndexedTerm later = terms[next + kAhead];
      const int64_t start = std::min(job.width, 4 * kLine);
      prefetch(job.table + later.row * job.width, 0, 1, start);
      prefetch(values_of(job, later), 0, 1, start);
    }
    const int64_t here = next;
    const uint32_t row = terms[here].row;
    while (next < end && terms[next].row == row) ++next;
    if (std::cmp_equal(row, job.padding_row)) continue;

    std::span<const IndexedTerm> all = terms.subspan(here, next - here);
    if (here == begin || next == end)
      all = std::ranges::equal_range(terms, row, {}, &IndexedTerm::row);
    const auto column_at = [&](int64_t term) {
      return std::min(job.width,
                      (terms.data() + term - all.data()) * lines / std::ssize(all) * kLine);
    };
    const bool is_whole = std::ssize(all) == next - here;
    const int64_t left = is_whole ? 0 : column_at(here);
    const int64_t right = is_whole ? job.width : column_at(next);
    if (left < right) add_columns(job, all, left, right);
  }
}

}  // namespace

template <>
void SumByIndex::run<kIsa>() const {
  const auto room = allocate_floats(2 * terms * sizeof(IndexedTerm) / sizeof(float));
  const std::span<const IndexedTerm> sorted =
      sorted_terms(*this, reinterpret_cast<IndexedTerm*>(room.get()));
  // A term costs a cache miss or two, however narrow it is.
  parallel_for(terms, rows_per_task(4 * std::max<int64_t>(width, 16)),
               [&](int64_t begin, int64_t end) { add_chunk(*this, sorted, begin, end); });
}

}  // namespace stoker::kernels
