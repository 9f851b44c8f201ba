#include "stoker/memory/plan/profile.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "stoker/memory/offload/activations.h"

namespace stoker::memory {
namespace {

/// Sums of bytes over ranges of moments.
class Timeline {
 public:
  explicit Timeline(const Profile& profile) : changes_(profile.moments.size() + 1) {}

  void add(int64_t bytes, int begin, int end) {
    end = std::min(end, static_cast<int>(changes_.size()) - 1);
    if (begin >= end) return;
    changes_[begin] += bytes;
    changes_[end] -= bytes;
  }

  std::vector<int64_t> totals() const {
    std::vector<int64_t> totals(changes_.size());
    std::partial_sum(changes_.begin(), changes_.end(), totals.begin());
    return totals;
  }

 private:
  std::vector<int64_t> changes_;
};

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

constexpr int kForever = std::numeric_limits<int>::max();

bool is_recomputed(int block, const TrainingPlan& plan) {
  return block != Profile::kNone && block < plan.recomputed_blocks;
}

}  // namespace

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

TrainingPlan::Parts held_under(const TrainingPlan& plan, const StaticMemory& static_memory) {
  return {
      .weights = static_memory.weights - (plan.offload_weights ? static_memory.movable_weights : 0),
      .optimizer =
          static_memory.state - (plan.offload_optimizer ? static_memory.movable_state : 0)};
}

PeakSimulator::PeakSimulator(const Profile& profile, const StaticMemory& static_memory,
                             int64_t batch_bytes, int64_t pieces, bool accumulates)
    : profile_(profile),
      static_memory_(static_memory),
      batch_bytes_(batch_bytes),
      pieces_(pieces),
      accumulates_(accumulates || pieces > 1),
      replays_(profile.blocks.size()) {
  Timeline own(profile);
  for (const Profile::IdleSpan& span : profile.idle_spans) {
    if (span.block == Profile::kNone ||
        (span.input_of != Profile::kNone && span.input_of <= span.block))
      continue;
    own.add(span.bytes, span.begin, profile.blocks[span.block].end);
    if (span.end > profile.blocks[span.block].replay)
      replays_[span.block].saved_bytes += span.bytes;
  }
  const std::vector<int64_t> idle = own.totals();
  for (size_t i = 0; i < replays_.size(); ++i) {
    const Profile::Block& block = profile.blocks[i];
    for (int at = block.begin; at < block.end; ++at) {
      replays_[i].peak_bytes =
          std::max(replays_[i].peak_bytes, profile.moments[at].peak_bytes + idle[at] -
                                               profile.moments[block.begin].start_bytes);
    }
  }
}

std::vector<int64_t> PeakSimulator::gradients_under(const TrainingPlan& plan) const {
  Timeline gradients(profile_);
  for (const Profile::Gradient& gradient : profile_.gradients) {
    if (!plan.offload_weights || !gradient.can_offload) {
      gradients.add(gradient.bytes, accumulates_ ? 0 : gradient.ready, kForever);
    } else if (accumulates_) {
      gradients.add(gradient.bytes, gradient.ready - 1, gradient.ready);
    }
  }
  return gradients.totals();
}

std::vector<int64_t> PeakSimulator::working_under(const TrainingPlan& plan) const {
  std::vector<int64_t> working;
  for (const Profile::Moment& moment : profile_.moments) {
    const bool adds_copies = plan.offload_weights && !profile_.has_weight_copies;
    working.push_back(moment.peak_bytes + (adds_copies ? moment.weight_bytes : 0));
  }
  for (int i = 0; i < std::min(std::ssize(profile_.blocks), plan.recomputed_blocks); ++i) {
    const Profile::Block& block = profile_.blocks[i];
    if (block.replay == Profile::kNone) continue;
    int64_t& first = working[block.replay];
    first = std::max(first + replays_[i].saved_bytes,
                     profile_.moments[block.replay].start_bytes + replays_[i].peak_bytes);
    // A recomputed block holds on to its weights as it does to its activations.
    for (int at = block.replay; at < block.done && plan.offload_weights; ++at) {
      working[at] += block.weight_bytes;
    }
  }
  return working;
}

PeakSimulator::Result PeakSimulator::under(const TrainingPlan& plan) const {
  Timeline fixed(profile_);
  Timeline movable(profile_);
  for (const Profile::IdleSpan& span : profile_.idle_spans) {
    if (is_recomputed(span.input_of, plan)) {
      fixed.add(span.bytes, span.begin, span.end);
    } else if (is_recomputed(span.block, plan)) {
      const int replay = profile_.blocks[span.block].replay;
      if (replay != Profile::kNone) fixed.add(span.bytes, replay + 1, span.end);
    } else {
      const bool is_small = span.bytes < OffloadedActivations::kSmallestBytes;
      (is_small ? fixed : movable).add(span.bytes, span.begin, span.end);
    }
  }
  for (int i = 0; i < std::min(std::ssize(profile_.blocks), plan.recomputed_blocks); ++i) {
    const Profile::Block& block = profile_.blocks[i];
    fixed.add(block.input_bytes, block.end, block.done);
  }
  const std::vector<int64_t> staying = fixed.totals();
  const std::vector<int64_t> idle = movable.totals();
  const std::vector<int64_t> gradients = gradients_under(plan);
  const std::vector<int64_t> working = working_under(plan);

  // First the update, with the pieces' outputs joined. Offloaded state has its scratch beside it.
  TrainingPlan::Parts parts = held_under(plan, static_memory_);
  parts.batch = batch_bytes_;
  parts.gradients = gradients[working.size() - 1];
  parts.working = profile_.output_bytes * (pieces_ > 1 ? 2 * pieces_ : 1) +
                  (plan.offload_optimizer ? 0 : static_memory_.update_scratch);
  Result result{parts};
  for (size_t at = 0; at < working.size(); ++at) {
    const int64_t kept = std::min(idle[at], plan.kept_activation_bytes.value_or(idle[at]));
    parts.gradients = gradients[at];
    parts.activations = staying[at] + kept;
    parts.working = working[at] + plan.prefetch_bytes + (pieces_ - 1) * profile_.output_bytes;
    if (parts.total() > result.parts.total()) result.parts = parts;
    result.offloaded_activation_bytes =
        std::max(result.offloaded_activation_bytes, idle[at] - kept);
  }
  return result;
}

}  // namespace stoker::memory
