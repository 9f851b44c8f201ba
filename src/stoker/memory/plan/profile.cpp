#include "stoker/memory/plan/profile.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker::memory {
namespace {

/// Those that grow with the batch.
std::vector<int64_t*> sizes_in(Profile& profile) {
  std::vector<int64_t*> sizes{&profile.output_bytes, &profile.need_bytes};
  for (Profile::Moment& moment : profile.moments) {
    sizes.insert(sizes.end(), {&moment.start_bytes, &moment.peak_bytes});
  }
  for (Profile::IdleSpan& span : profile.idle_spans) sizes.push_back(&span.bytes);
  for (Profile::Block& block : profile.blocks) {
    sizes.insert(sizes.end(), {&block.input_bytes, &block.flops});
  }
  return sizes;
}

bool have_same_timeline(const Profile& a, const Profile& b) {
  const auto times = [](const Profile::IdleSpan& span) { return std::pair(span.begin, span.end); };
  return a.moments.size() == b.moments.size() && a.blocks.size() == b.blocks.size() &&
         std::ranges::equal(a.idle_spans, b.idle_spans, {}, times, times);
}

}  // namespace

void Timeline::add(int64_t bytes, int begin, int end) {
  end = std::min(end, static_cast<int>(changes_.size()) - 1);
  if (begin >= end) return;
  changes_[begin] += bytes;
  changes_[end] -= bytes;
}

std::vector<int64_t> Timeline::totals() const {
  std::vector<int64_t> totals(changes_.size());
  std::partial_sum(changes_.begin(), changes_.end(), totals.begin());
  return totals;
}

int64_t Profile::activation_peak_bytes() const {
  Timeline idle(*this);
  for (const IdleSpan& span : idle_spans) idle.add(span.bytes, span.begin, span.end);
  const std::vector<int64_t> totals = idle.totals();
  int64_t peak = 0;
  for (size_t i = 0; i < moments.size(); ++i) {
    peak = std::max(peak, moments[i].peak_bytes + totals[i]);
  }
  return peak;
}

Profile extrapolate(const Profile& smaller, const Profile& larger, int64_t rows) {
  const double reach =
      static_cast<double>(rows - larger.rows) / static_cast<double>(larger.rows - smaller.rows);
  const auto grown = [=](int64_t low, int64_t high) {
    return static_cast<double>(high) +
           reach * static_cast<double>(std::max<int64_t>(high - low, 0));
  };
  Profile result = larger;
  result.rows = rows;
  result.is_exact = false;
  const std::vector<int64_t*> sizes = sizes_in(result);
  if (have_same_timeline(smaller, larger)) {
    Profile low = smaller;
    const std::vector<int64_t*> lows = sizes_in(low);
    for (size_t i = 0; i < sizes.size(); ++i) *sizes[i] = std::llround(grown(*lows[i], *sizes[i]));
    return result;
  }
  // Other ops ran at the two sizes, so only their peaks can be compared.
  const int64_t peak = std::max<int64_t>(larger.activation_peak_bytes(), 1);
  const double factor = grown(smaller.activation_peak_bytes(), peak) / static_cast<double>(peak);
  for (int64_t* size : sizes) *size = std::llround(static_cast<double>(*size) * factor);
  return result;
}

}  // namespace stoker::memory
