#include "stoker/data/cursor.h"

#include <cmath>

#include "stoker/core/random.h"
#include "stoker/core/span.h"
#include "stoker/data/digest.h"

namespace stoker::data {
namespace {

constexpr int kProbedBatches = 4;
constexpr double kWaitWorthWorkers = 0.2;
constexpr std::chrono::milliseconds kShortestWaitTold{100};

/// "100 shuffled samples" of "100 shuffled samples in 7 batches of 16".
std::string samples_in(const std::string& signature) {
  return signature.substr(0, signature.find(" in "));
}

}  // namespace

void Cursor::attach(BatchesRef batches, const Settings& settings) {
  if (batches == batches_) return;
  batches->configure(settings);
  settings_ = settings;
  batches_ = std::move(batches);
  restart_epoch();
}

std::optional<Tree> Cursor::next() {
  const Span in_trace(phase::kWaitForData);
  const bool was_started = is_started_;
  const Clock::time_point asked_at = Clock::now();
  std::optional<Tree> batch = read();
  const Clock::time_point before = std::exchange(read_at_, Clock::now());
  if (was_started) {
    waited_ += read_at_ - asked_at;
    elapsed_ += read_at_ - before;
  }
  return batch;
}

std::optional<Tree> Cursor::read() {
  if (!loaded_.is_none()) hand_over_loaded();
  // If either call throws, the next try starts again from the position.
  if (!std::exchange(is_started_, false)) {
    left_in_round_ = 0;
    batches_->start(position_);
  }
  const bool drops = settings_.ranks > 1 && !batches_->skips_for_ranks();
  if (drops) drop(std::exchange(left_in_round_, 0) + settings_.rank);
  std::optional<Tree> batch = batches_->next();
  is_started_ = true;
  if (!batch) return batch;
  position_.batch += settings_.ranks;
  if (drops) left_in_round_ = settings_.ranks - 1 - settings_.rank;
  return batch;
}

void Cursor::catch_up(const Stateful& generators) {
  const State loaded = state_dict();
  const int64_t batch = std::exchange(position_.batch, 0);
  loaded_ = {};
  try {
    run_and_restore(generators, [&] {
      while (position_.batch < batch && read()) continue;
    });
  } catch (...) {
    load_state_dict(loaded);
    throw;
  }
}

bool Cursor::needs_resume_check() const {
  return !loaded_.is_none() && !is_only_suspended_ &&
         (position_.epoch > 0 || position_.batch > 0) && batches_->may_hide_state(position_);
}

std::optional<Tree> Cursor::next_with_resume_check(const Stateful& surroundings) {
  hand_over_loaded();
  const auto digest = [&](const std::optional<Tree>& batch) {
    return batch ? batches_->digest(*batch) : "";
  };
  std::string tried;
  run_and_restore(Stateful::of(*this),
                  [&] { run_and_restore(surroundings, [&] { tried = digest(next()); }); });
  std::optional<Tree> batch = next();
  if (digest(batch) != tried) {
    warn_of_inexact_resume("from the same saved state, the loader gave two different batches");
  }
  return batch;
}

std::string Cursor::probe() const {
  Settings whole = settings_;
  whole.rank = 0;
  whole.ranks = 1;
  whole.is_read_alike = whole.is_probe = true;
  std::string digests;
  const auto read_some = [&] {
    batches_->configure(whole);
    batches_->start({position_.epoch, 0});
    for (int i = 0; i < kProbedBatches; ++i) {
      const std::optional<Tree> batch = batches_->next();
      if (!batch) break;
      digests += batches_->digest(*batch);
    }
  };
  run_and_restore(Stateful::of(*batches_), [&] { run_and_restore(own_generators(), read_some); });
  return digests;
}

Stateful Cursor::own_generators() const {
  return {[this] { return batches_->generators(); },
          [this](const State& state) { batches_->set_generators(state); }};
}

std::string Cursor::describe() const {
  std::string text = batches_->signature() + "; " + batches_->method();
  if (waited_ < kShortestWaitTold || waited_ < kWaitWorthWorkers * elapsed_) return text;
  const double share = std::chrono::duration<double>(waited_) / elapsed_;
  text += c10::str("; waiting for it takes ", std::lround(100 * share), "% of the time");
  const std::optional<int64_t> workers = batches_->workers();
  const int64_t most = std::min(settings_.cores(), Settings::kMostAddedWorkers);
  if (!workers || *workers >= most || most == 1) return text;
  Settings chosen = settings_;
  chosen.num_workers = Settings::kAutoWorkers;
  const bool can_choose = settings_.num_workers != Settings::kAutoWorkers && *workers == 0;
  return text + ", so try num_workers=" +
         (can_choose && chosen.workers(0) > 0 ? "'auto'" : std::to_string(most));
}

void Cursor::drop(int64_t count) {
  while (count-- > 0 && batches_->next()) continue;
}

void Cursor::finish_round() {
  if (is_started_) drop(std::exchange(left_in_round_, 0));
}

void Cursor::set_shard(int64_t rank, int64_t ranks, bool is_read_alike) {
  settings_.is_read_alike = is_read_alike;
  settings_.rank = rank;
  settings_.ranks = ranks;
  is_sharded_ = ranks > 1;
  batches_->configure(settings_);
}

void Cursor::hand_over_loaded() {
  const std::string saved = loaded_["signature"].text();
  // Other ranks that together take as many samples a round go on from the same sample.
  const std::optional<int64_t> size = batches_->batch_size();
  const State* round = loaded_.find("round");
  const bool is_regrouped = size && round && saved != batches_->signature() &&
                            samples_in(saved) == samples_in(batches_->signature()) &&
                            (*round)["samples"].count() == *size * settings_.ranks;
  if (is_regrouped) {
    position_.batch =
        position_.batch / std::max<int64_t>((*round)["batches"].count(), 1) * settings_.ranks;
  }
  if (is_regrouped || saved == batches_->signature()) {
    batches_->load_state_dict(loaded_["pass"]);
    batches_->set_generators(loaded_["generators"]);
  } else if (position_.batch > 0) {
    TORCH_WARN("The data was ", saved, ", and is now ", batches_->signature(), ". So epoch ",
               position_.epoch + 1, " starts again, and not from batch ", position_.batch, ".");
    position_.batch = 0;
  }
  loaded_ = {};
}

void Cursor::finish_epoch() {
  position_ = {position_.epoch + 1, 0};
  is_started_ = false;
}

void Cursor::restart_epoch() {
  if (loaded_.is_none()) position_.batch = 0;
  is_started_ = false;
}

void Cursor::suspend() {
  if (!loaded_.is_none()) {
    if (is_only_suspended_ || loaded_["signature"].text() != batches_->signature()) return;
    batches_->load_state_dict(loaded_["pass"]);
    return batches_->set_generators(loaded_["generators"]);
  }
  load_state_dict(state_dict().snapshot());
  is_only_suspended_ = true;
}

State Cursor::state_dict() const {
  State own = loaded_;
  if (own.is_none() && batches_) {
    own = State::Dict{{"signature", batches_->signature()},
                      {"pass", batches_->state_dict()},
                      {"generators", batches_->generators()}};
    if (const std::optional<int64_t> size = batches_->batch_size()) {
      own.set("round",
              State::Dict{{"samples", *size * settings_.ranks}, {"batches", settings_.ranks}});
    }
  }
  return State::Dict{{"epoch", position_.epoch}, {"batch", position_.batch}, {"source", own}};
}

void Cursor::load_state_dict(const State& state) {
  const Batches::Position position{state["epoch"].count(), state["batch"].count()};
  loaded_ = state["source"];
  position_ = position;
  is_only_suspended_ = false;
  restart_epoch();
}

}  // namespace stoker::data
