#include "stoker/data/cursor.h"

#include "stoker/core/span.h"

namespace stoker::data {
namespace {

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
  restart_pass();
}

std::optional<Tree> Cursor::next() {
  const Span in_trace(phase::kWaitForData);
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

void Cursor::drop(int64_t count) {
  while (count-- > 0 && batches_->next()) continue;
}

void Cursor::finish_round() {
  if (is_started_) drop(std::exchange(left_in_round_, 0));
}

void Cursor::share_out(int64_t rank, int64_t ranks) {
  settings_.rank = rank;
  settings_.ranks = ranks;
  is_shared_out_ = ranks > 1;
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

void Cursor::finish_pass() {
  position_ = {position_.epoch + 1, 0};
  is_started_ = false;
}

void Cursor::restart_pass() {
  if (loaded_.is_none()) position_.batch = 0;
  is_started_ = false;
}

void Cursor::suspend() { load_state_dict(state_dict().snapshot()); }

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
  restart_pass();
}

}  // namespace stoker::data
