#include "stoker/engine/budget_keeper.h"

#include <c10/core/GradMode.h>

#include "stoker/engine/pieces.h"
#include "stoker/hardware/memory_profile.h"
#include "stoker/memory/forward_snapshot.h"
#include "stoker/memory/plan/budget.h"

namespace stoker {
namespace {

using memory::in_units;
using memory::Planner;

constexpr int kMostFailures = 8;

int64_t budget_of(const AcceleratorConfig& config, at::Device device) {
  memory::prepare_to_count(device);
  return memory::budget_bytes("memory_budget", config.memory_budget, device).value_or(0);
}

std::optional<Path> spill_dir_of(const AcceleratorConfig& config) {
  return config.spill_dir ? std::optional<Path>(*config.spill_dir) : std::nullopt;
}

}  // namespace

memory::ProbeTarget trial_of(const memory::TrainState& subject,
                             const dispatch::ScopeSettings& scope, const ForwardPass& forward) {
  return {subject, scope, [forward](const Tree& batch) {
            Outcome outcome = forward(batch);
            return memory::ProbeTarget::Result{std::move(outcome.loss.mean),
                                               std::move(outcome.output)};
          }};
}

memory::PlanRequest question_about(const Tree& batch, const memory::TrainState& subject,
                                   const AcceleratorConfig& config,
                                   const dispatch::ScopeSettings& scope,
                                   std::optional<int64_t> budget) {
  return {.rows = rows_of(batch),
          .batch_bytes = bytes_in(batch),
          .grad_accum_steps = config.grad_accum_steps,
          .budget_bytes = budget,
          .recomputes_all = config.gradient_checkpointing,
          .may_split = config.split_batch,
          .has_batch_norm = !subject.model->batch_norms().empty(),
          .use_amp = scope.autocast || scope.fp8,
          .is_on_cpu = subject.device.is_cpu()};
}

struct BudgetKeeper::Entered {
  Entered(BudgetKeeper& keeper, memory::Limit limit)
      : passage(keeper.residence_.begin_pass(keeper.plan_.recomputed_blocks)),
        gauge(std::make_unique<memory::Gauge>(keeper.subject_.device, limit)),
        left(c10::GradMode::is_enabled() ? keeper.left_by_scope_ : nullptr) {}

  ~Entered() {
    if (left) *left = std::max<int64_t>(gauge->bytes(), 0);
  }

  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

  std::unique_ptr<memory::PlannedHooks> passage;
  std::unique_ptr<memory::Gauge> gauge;
  std::shared_ptr<int64_t> left;
};

BudgetKeeper::BudgetKeeper(memory::TrainState subject, AcceleratorConfig config,
                           dispatch::ScopeSettings scope)
    : subject_(std::move(subject)),
      config_(std::move(config)),
      scope_(std::move(scope)),
      budget_(budget_of(config_, subject_.device)),
      aim_(budget_),
      residence_(subject_, {spill_dir_of(config_)}),
      holdings_(subject_.static_memory()),
      plan_(provisional_plan()) {
  if (!plan_.offload_weights) subject_.model->move_to(subject_.device);
  settle();
}

TrainingPlan BudgetKeeper::provisional_plan() const {
  const int64_t usable = budget_ / 10 * 9;
  const int64_t with_gradients = holdings_.weights + holdings_.gradients;
  TrainingPlan plan{.grad_accum_steps = config_.grad_accum_steps,
                    .offload_optimizer = with_gradients + holdings_.state > usable,
                    .budget_bytes = budget_};
  plan.offload_weights =
      subject_.device.is_cpu() ? with_gradients > usable : plan.offload_optimizer;
  plan.parts = memory::held_under(plan, holdings_);
  plan.parts.gradients = plan.offload_weights ? 0 : holdings_.gradients;
  const int64_t spare = std::max<int64_t>(budget_ - plan.peak_bytes(), 0);
  plan.kept_activation_bytes = spare / 3;
  if (plan.offload_weights) plan.prefetch_bytes = std::min(spare / 8, holdings_.largest_weight);
  plan.reason = c10::str("No step has been measured against the budget of ", in_units(budget_),
                         " yet. Until then, whatever might not fit is offloaded.");
  return plan;
}

bool BudgetKeeper::needs_plan(std::span<const at::Tensor> parameters) const {
  return !is_measured_ || (awaits_state_ && has_updated_) ||
         memory::trainable_bytes(parameters) != trainable_bytes_;
}

void BudgetKeeper::settle() {
  holdings_ = subject_.static_memory();
  trainable_bytes_ = memory::trainable_bytes(subject_.optimizer->parameters());
  residence_.place(plan_);
  missing_state_bytes_ =
      std::max<int64_t>(holdings_.state - memory::total_bytes(subject_.state_tensors()), 0);
}

void BudgetKeeper::adopt(TrainingPlan plan) {
  const bool is_news = !is_measured_ || !plan.acts_like(plan_);
  residence_.place(plan);  // If the disk is full, the old plan stands.
  plan_ = std::move(plan);
  plan_.budget_bytes = budget_;
  is_measured_ = true;
  settle();
  awaits_state_ = holdings_.is_state_guessed && !has_updated_;
  if (is_news && config_.verbose) subject_.host->print("Stoker: " + plan_.reason);
}

/// Measuring stays within the budget too, if need be with everything else offloaded. Only to name
/// the smallest budget that would do does it take more.
Planner BudgetKeeper::search(const Tree& batch, const ForwardPass& forward, int64_t budget) {
  const c10::AutoGradMode with_gradients(true);
  holdings_ = subject_.static_memory();
  const memory::PlanRequest question = question_about(batch, subject_, config_, scope_, budget);
  const int64_t smallest_rows = Planner::sizes_for(question).back();
  std::map<int64_t, memory::Profile> measured;
  bool has_passed_over = false;

  const auto search_with = [&](bool is_last_resort) {
    memory::ProbeTarget trial = trial_of(subject_, scope_, forward);
    trial.weights = residence_.weights();
    if (trial.weights) trial.weights->set_prefetch_bytes(0);
    const int64_t room = is_last_resort
                             ? memory_of(subject_.device).free_bytes / 10 * 9
                             : budget_ - subject_.resident_bytes() - question.batch_bytes;
    has_passed_over = false;
    return Planner(question, holdings_, [&](int64_t rows) -> std::optional<memory::Profile> {
      if (measured.contains(rows)) return measured[rows];
      if (is_last_resort && rows != smallest_rows) return std::nullopt;
      try {
        return measured[rows] = memory::probe(trial, piece_of(batch, 0, rows),
                                              {room, is_last_resort ? room : budget_});
      } catch (const c10::OutOfMemoryError&) {
        if (is_last_resort) throw;
      }
      has_passed_over = true;
      return std::nullopt;
    });
  };

  Planner planner = search_with(false);
  if (!planner.cheapest() && has_passed_over && !residence_.weights()) {
    residence_.place({.offload_optimizer = true, .offload_weights = true});
    planner = search_with(false);
  }
  return planner.cheapest() || measured.contains(smallest_rows) ? planner : search_with(true);
}

Planner BudgetKeeper::search_within_aim(const Tree& batch, const ForwardPass& forward) {
  Planner planner = search(batch, forward, aim_);
  // The shortage that lowered the aim may be over.
  return planner.cheapest() || std::exchange(aim_, budget_) == budget_
             ? planner
             : search(batch, forward, budget_);
}

void BudgetKeeper::plan_for(const Tree& batch, const ForwardPass& forward) {
  try {
    const Planner planner = search_within_aim(batch, forward);
    TORCH_CHECK_VALUE(planner.cheapest(), planner.refusal());
    adopt(*planner.cheapest());
  } catch (...) {
    settle();
    throw;
  }
}

void BudgetKeeper::recover(const Tree& batch, const ForwardPass& forward, int failures,
                           const std::string& cause) {
  TORCH_CHECK_WITH(OutOfMemoryError, failures <= kMostFailures, cause);
  memory::release_cached_memory(subject_.device);
  // A second failure shows that the measurement is off, or that something else takes the memory.
  const int64_t aim = std::min(aim_, plan_.peak_bytes()) / 5 * 4;
  try {
    const Planner planner =
        failures > 1 ? search(batch, forward, aim) : search_within_aim(batch, forward);
    const std::optional<TrainingPlan>& next =
        planner.cheapest() ? planner.cheapest() : planner.smallest();
    if (!next || (!planner.cheapest() && (failures == 1 || next->acts_like(plan_)))) {
      C10_THROW_ERROR(
          OutOfMemoryError,
          failures > 1 ? cause : "out of memory on this batch, since " + planner.refusal());
    }
    adopt(*next);
    if (planner.cheapest() && failures > 1) aim_ = aim;
  } catch (...) {
    settle();
    throw;
  }
  ++recoveries_;
}

memory::Limit BudgetKeeper::limit(std::span<const at::Tensor> parameters,
                                  int64_t other_bytes) const {
  const int64_t held = memory::held_under(plan_, holdings_).total() +
                       memory::resident_bytes(memory::gradients_of(parameters), subject_.device);
  return {budget_ - held - other_bytes, budget_};
}

std::shared_ptr<void> BudgetKeeper::enter_scope() {
  if (!entered_.expired()) return nullptr;
  auto entered = std::make_shared<Entered>(*this, limit(subject_.optimizer->parameters(), 0));
  entered_ = entered;
  return entered;
}

std::shared_ptr<void> BudgetKeeper::enter_backward() {
  const std::shared_ptr<Entered> entered = entered_.lock();
  if (!entered) {
    return std::make_shared<memory::Gauge>(
        subject_.device,
        limit(subject_.optimizer->parameters(), std::exchange(*left_by_scope_, 0)));
  }
  entered->gauge->check();
  entered->passage->make_room();
  entered->passage->count_blocks_anew();
  return nullptr;
}

std::optional<Tree> BudgetKeeper::try_to_evaluate(const Tree& batch, const Forward& forward) {
  memory::ForwardSnapshot rewind(subject_);
  try {
    Tree output;
    memory::Gauge gauge(subject_.device, limit(subject_.optimizer->parameters(), bytes_in(batch)));
    subject_.host->attempt([&] { rewind.watch([&] { output = forward(batch); }); });
    gauge.check();
    return output;
  } catch (const c10::OutOfMemoryError&) {
    rewind.restore();
  }
  residence_.end_pass();
  memory::release_cached_memory(subject_.device);
  return std::nullopt;
}

Tree BudgetKeeper::evaluate_offloaded(const Tree& batch, const Forward& forward) {
  ++offloaded_evaluations_;
  if (subject_.device.is_cpu()) {
    const allocator::SpillGuard on_disk(&residence_.store()->spill());
    return forward(batch);
  }
  Tree output;
  try {
    residence_.place({.offload_optimizer = true, .offload_weights = true});
    memory::Gauge gauge(
        subject_.device,
        memory::Limit{budget_ - subject_.resident_bytes() - bytes_in(batch), budget_});
    output = forward(batch);
    gauge.check();
  } catch (...) {
    settle();
    throw;
  }
  settle();
  return output;
}

std::shared_ptr<void> BudgetKeeper::enter_update() {
  struct Update {
    explicit Update(allocator::Spill* spill) : diversion(spill) {}

    allocator::pool::Unmetered never_halfway;
    allocator::SpillGuard diversion;
    std::optional<dispatch::Scope> without_visits;
  };
  residence_.end_pass();
  const bool is_on_disk = plan_.offload_optimizer && subject_.device.is_cpu();
  if (is_on_disk) {
    // A disk that is too full must be found before any weight has moved.
    residence_.store()->spill().allocate(holdings_.update_scratch + missing_state_bytes_);
  }
  missing_state_bytes_ = 0;
  has_updated_ = true;
  const auto update = std::make_shared<Update>(is_on_disk ? &residence_.store()->spill() : nullptr);
  if (plan_.offload_optimizer) update->without_visits.emplace(nullptr);
  return update;
}

void BudgetKeeper::after_update() {
  if (const std::shared_ptr<Entered> entered = entered_.lock()) {
    entered->gauge.reset();  // The old limit must be lifted first.
    entered->gauge = std::make_unique<memory::Gauge>(subject_.device,
                                                     limit(subject_.optimizer->parameters(), 0));
  }
}

allocator::Spill* BudgetKeeper::spill_for_copies() {
  // Loading holds two copies: the checkpoint, and the state to go back to.
  const int64_t copies = 2 * (holdings_.weights + holdings_.state + holdings_.gradients);
  if (subject_.device.is_cpu() ? plan_.peak_bytes() + copies <= budget_
                               : copies <= memory_of(at::kCPU).free_bytes) {
    return nullptr;
  }
  return &residence_.store()->spill();
}

State BudgetKeeper::state_dict() const {
  return State::Dict{{"plan", is_measured_ ? plan_.state_dict() : State()},
                     {"aim_bytes", aim_},
                     {"awaits_state", awaits_state_},
                     {"has_updated", has_updated_}};
}

void BudgetKeeper::load_state_dict(const State& state) {
  TrainingPlan saved;
  if (!state["plan"].is_none()) saved.load_state_dict(state["plan"]);
  const bool serves =
      saved.budget_bytes == budget_ && (config_.split_batch || !saved.splits_batch) &&
      (subject_.device.is_cpu() || saved.offload_weights == saved.offload_optimizer);
  aim_ = serves ? std::min(budget_, state["aim_bytes"].count()) : budget_;
  awaits_state_ = state["awaits_state"].flag();
  has_updated_ = state["has_updated"].flag();
  is_measured_ = serves;
  plan_ = serves ? std::move(saved) : provisional_plan();
}

void BudgetKeeper::describe(Report& report) const {
  std::string state = plan_.reason;
  if (recoveries_ > 0) {
    state += c10::str(" Recovered from running out of memory ", recoveries_, " times.");
  }
  if (offloaded_evaluations_ > 0) {
    state += c10::str(" Offloaded ", offloaded_evaluations_, " evaluations that did not fit.");
  }
  report.features.push_back({"memory budget", std::move(state)});
  if (const memory::OffloadStore* tier = residence_.store_if_used(); tier && plan_.offloads()) {
    report.features.push_back({"offload", tier->describe_traffic()});
  }
}

}  // namespace stoker
