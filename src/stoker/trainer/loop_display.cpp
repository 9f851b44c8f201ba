// What a run shows of itself.

#include "stoker/trainer/loop.h"

namespace stoker::trainer {

int64_t Loop::current_epoch() const {
  const bool is_under_way = progress_.is_epoch_over || accelerator_.cursor().position().batch > 0;
  return progress_.epoch + (is_under_way ? 1 : 0);
}

std::string Loop::place_text() const {
  const auto out_of = [](std::optional<int64_t> limit) {
    return limit ? c10::str('/', *limit) : "";
  };
  return c10::str("epoch ", current_epoch(), out_of(epochs_), ", update ", accelerator_.updates(),
                  out_of(config_.max_updates));
}

std::optional<double> Loop::fraction_done() {
  std::optional<double> fraction;
  if (config_.max_updates) {
    fraction =
        static_cast<double>(accelerator_.updates()) / static_cast<double>(*config_.max_updates);
  }
  if (!epochs_) return fraction;
  const int64_t size = trainer_.task_.train_loader->size().value_or(last_epoch_size_);
  if (size <= 0) return fraction;
  const double of_epoch =
      static_cast<double>(accelerator_.cursor().position().batch) / static_cast<double>(size);
  const double epochs_done = static_cast<double>(progress_.epoch) + std::min(of_epoch, 1.0);
  return std::max(fraction.value_or(0), epochs_done / static_cast<double>(*epochs_));
}

void Loop::show_progress(const Tree& step, double count) {
  if (!bar_) return;
  since_shown_.add(step, count);
  if (!bar_->advance(count)) return;
  Metrics values = std::exchange(since_shown_, {}).values();
  values.resize(std::min<size_t>(values.size(), 1));
  values.emplace_back("lr", accelerator_.optimizer().learning_rates().front());
  bar_->show({place_text(), fraction_done(), values});
}

void Loop::say(const std::string& line) {
  if (bar_) bar_->say(line);
}

}  // namespace stoker::trainer
