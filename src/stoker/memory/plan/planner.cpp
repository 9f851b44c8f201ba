#include "stoker/memory/plan/planner.h"

#include <ATen/Parallel.h>

#include "stoker/memory/plan/budget.h"

namespace stoker::memory {
namespace {

/// Nominal speeds. Only their ratios matter, and only roughly.
struct Speeds {
  double flops;
  double memory_bytes;
  double offload_bytes;
  double seconds_per_moment = 20e-6;
};

Speeds speeds_of(bool is_on_cpu) {
  if (is_on_cpu) return {50e9 * at::get_num_threads(), 10e9, 0.5e9};
  return {50e12, 1e12, 10e9};
}

double as_number(int64_t count) { return static_cast<double>(count); }

std::string listed(std::vector<std::string> items) {
  const std::string last = items.back();
  items.pop_back();
  return items.empty() ? last : c10::Join(", ", items) + " and " + last;
}

}  // namespace

int64_t Planner::with_margin(int64_t peak_bytes) {
  return peak_bytes + peak_bytes / 50 + (int64_t{32} << 10);
}

std::vector<int64_t> Planner::sizes_for(const PlanRequest& request) {
  std::vector<int64_t> sizes{request.rows};
  if (!request.may_split || request.has_batch_norm) return sizes;
  // Each size costs a measuring pass, so near neighbours are passed over.
  for (int64_t size = request.rows / 2; size >= 1; --size) {
    if (request.rows % size == 0 && 3 * size <= 2 * sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

Planner::Planner(const PlanRequest& request, const StaticMemory& static_memory,
                 const Profiles& profiles)
    : request_(request), static_memory_(static_memory) {
  std::optional<Profile> profile;
  for (const int64_t size : sizes_for(request)) {
    const int64_t pieces = request.rows / std::max<int64_t>(size, 1);
    if (cheapest_ && profile && lowest_cost_ <= cost_of_splitting(*profile, pieces)) return;
    profile = profiles(size);
    if (profile && profile->has_batch_norm) {
      request_.has_batch_norm = true;
      TORCH_CHECK_VALUE(size == request.rows,
                        "the batch is too large for the memory budget, and splitting it would "
                        "change what a BatchNorm in the forward pass computes; use a smaller "
                        "batch, or turn split_batch off");
      consider_all(*profile);
      return;
    }
    if (profile) consider_all(*profile);
  }
}

void Planner::consider_all(const Profile& profile) {
  const int64_t pieces = profile.rows < request_.rows ? request_.rows / profile.rows : 1;
  const auto first_unfit =
      std::ranges::find_if(profile.blocks, &Profile::Block::are_inputs_changed);
  const int64_t blocks =
      request_.recomputes_all ? std::ssize(profile.blocks) : first_unfit - profile.blocks.begin();
  has_blocks_ = blocks > 0;
  const PeakSimulator simulator(profile, static_memory_, request_.batch_bytes, pieces,
                                request_.grad_accum_steps > 1);
  TrainingPlan plan{.batch_size = profile.rows,
                    .grad_accum_steps = pieces * request_.grad_accum_steps,
                    .splits_batch = pieces > 1,
                    .recomputed_blocks = request_.recomputes_all ? blocks : 0,
                    .use_amp = request_.use_amp,
                    .budget_bytes = request_.budget_bytes};
  if (pieces == 1) {
    plan.parts = simulator.under(plan).parts;
    plain_peak_ = plan.peak_bytes();
    const int64_t need = profile.is_exact ? *plain_peak_ : with_margin(*plain_peak_);
    if (need <= request_.budget_bytes.value_or(need)) {
      plan.reason = explain(plan, profile);
      cheapest_ = smallest_ = plan;
      return;
    }
  }
  // Each simulation goes through the whole pass, so only so many counts are tried.
  constexpr int64_t kMostCounts = 128;
  const int64_t stride = std::max<int64_t>((blocks + kMostCounts - 1) / kMostCounts, 1);
  for (int64_t count = plan.recomputed_blocks; count < blocks + stride; count += stride) {
    plan.recomputed_blocks = std::min(count, blocks);
    for (const auto& [state, weights] : {std::pair(false, false), {true, false}, {true, true}}) {
      // A GPU's update runs where the weights are, so state cannot leave without them.
      if (state && (!request_.may_offload_state || (!weights && !request_.is_on_cpu))) continue;
      plan.offload_optimizer = state;
      plan.offload_weights = weights;
      for (const std::optional<int64_t> kept : {std::optional<int64_t>(), {int64_t{0}}}) {
        plan.kept_activation_bytes = kept;
        consider(plan, simulator, profile);
      }
    }
  }
}

void Planner::consider(TrainingPlan plan, const PeakSimulator& simulator, const Profile& profile) {
  plan.parts = simulator.under(plan).parts;
  if (!smallest_ || plan.peak_bytes() < smallest_->peak_bytes()) {
    smallest_ = plan;
    smallest_->reason = explain(plan, profile);
  }
  const int64_t budget = request_.budget_bytes.value_or(0);
  if (with_margin(plan.peak_bytes()) > budget) return;

  // What is left over goes to fetching ahead, and to activations that then need not leave.
  int64_t spare = (budget - with_margin(plan.peak_bytes())) / 52 * 50;
  if (plan.offload_weights) {
    plan.prefetch_bytes =
        std::min(plan.offload_activations() ? spare / 2 : spare, 3 * static_memory_.largest_weight);
    spare -= plan.prefetch_bytes;
  }
  if (plan.offload_activations()) plan.kept_activation_bytes = spare;
  const double cost = cost_of(plan, simulator, profile);
  if (cheapest_ && cost >= lowest_cost_) return;
  lowest_cost_ = cost;
  plan.parts = simulator.under(plan).parts;
  plan.reason = explain(plan, profile);
  cheapest_ = std::move(plan);
}

/// Each further piece reads the weights twice, adds to the gradients, and calls every op again.
double Planner::cost_of_splitting(const Profile& profile, int64_t pieces) const {
  const Speeds speeds = speeds_of(request_.is_on_cpu);
  const double traffic = as_number(2 * static_memory_.weights + 4 * static_memory_.gradients);
  return as_number(pieces - 1) *
         (traffic / speeds.memory_bytes +
          as_number(std::ssize(profile.moments)) * speeds.seconds_per_moment);
}

/// The seconds that the plan adds to a batch.
double Planner::cost_of(const TrainingPlan& plan, const PeakSimulator& simulator,
                        const Profile& profile) const {
  const Speeds speeds = speeds_of(request_.is_on_cpu);
  const int64_t pieces = plan.grad_accum_steps / request_.grad_accum_steps;
  double per_piece = 0;
  int64_t moved_per_piece = 2 * simulator.under(plan).offloaded_activation_bytes;
  for (int64_t i = 0; i < plan.recomputed_blocks; ++i) {
    const Profile::Block& block = profile.blocks[i];
    per_piece += as_number(block.flops) / speeds.flops +
                 as_number(2 * simulator.saved_bytes(i)) / speeds.memory_bytes +
                 (block.end - block.begin) * speeds.seconds_per_moment;
  }
  int64_t moved_per_update = plan.offload_optimizer ? 2 * static_memory_.movable_state : 0;
  if (plan.offload_weights) {
    moved_per_piece += 2 * static_memory_.movable_weights + 2 * static_memory_.gradients;
    moved_per_update += 3 * static_memory_.gradients;
  }
  const double moved = as_number(pieces * moved_per_piece) +
                       as_number(moved_per_update) / as_number(request_.grad_accum_steps);
  return cost_of_splitting(profile, pieces) + as_number(pieces) * per_piece +
         moved / speeds.offload_bytes;
}

std::string Planner::explain(const TrainingPlan& plan, const Profile& profile) const {
  std::vector<std::string> acts;
  std::vector<std::string> offloaded;
  if (plan.splits_batch) acts.push_back(c10::str("runs the batch in pieces of ", plan.batch_size));
  if (plan.recomputed_blocks > 0) {
    acts.push_back(
        c10::str("recomputes ", plan.recomputed_blocks, " of ", profile.blocks.size(), " blocks"));
  }
  if (plan.offload_weights) offloaded = {"weights", "gradients"};
  if (plan.offload_optimizer) offloaded.emplace_back("optimizer state");
  if (plan.kept_activation_bytes) {
    offloaded.push_back("activations beyond " + in_units(*plan.kept_activation_bytes));
  }
  if (!offloaded.empty()) acts.push_back("offloads " + listed(offloaded));

  const std::string peak = in_units(plan.peak_bytes());
  const std::string budget = plan.budget_bytes ? in_units(*plan.budget_bytes) : "";
  std::string reason;
  if (plain_peak_ == plan.peak_bytes() && !plan.offloads() && !plan.splits_batch) {
    reason = c10::str("An update needs ", peak, acts.empty() ? "" : " when it " + listed(acts),
                      budget.empty() ? "." : ", which fits the budget of " + budget + ".");
  } else {
    reason = c10::str("As written, an update ",
                      plain_peak_ ? "needs " + in_units(*plain_peak_) + ", which " : "",
                      "is too much for the budget of ", budget, ". The cheapest plan that fits ",
                      acts.empty() ? "changes nothing" : listed(acts), ", and needs ", peak, ".");
    if (request_.may_split && request_.has_batch_norm) {
      reason += " The batch is not split, since that would change what BatchNorm computes.";
    }
  }
  if (static_memory_.is_state_guessed) {
    reason += " The optimizer is taken to keep two numbers for each weight, until it has stepped.";
  }
  return reason;
}

std::string Planner::shortfall() const {
  TORCH_INTERNAL_ASSERT(smallest_);
  return c10::str("the memory budget of ", in_units(request_.budget_bytes.value_or(0)),
                  " cannot be met: the smallest that would do is '",
                  as_budget(with_margin(with_margin(smallest_->peak_bytes()))), "'");
}

std::string Planner::refusal() const {
  TORCH_INTERNAL_ASSERT(smallest_);
  std::vector<std::string> options;
  if (!request_.may_split && !request_.has_batch_norm && request_.rows > 1) {
    options.emplace_back("set split_batch=True");
  }
  if (smallest_->batch_size > 1) options.emplace_back("use a smaller batch with grad_accum_steps");
  options.emplace_back("use shorter or smaller inputs");
  if (!request_.use_amp) options.emplace_back("set dtype='bf16'");
  if (!has_blocks_) options.emplace_back("give the model blocks that can be recomputed");
  return c10::str(shortfall(), ". To lower that, ", c10::Join(", or ", options));
}

}  // namespace stoker::memory
