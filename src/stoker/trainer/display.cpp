#include "stoker/trainer/display.h"

namespace stoker::trainer {

std::string Display::place() const {
  const auto out_of = [](std::optional<int64_t> limit) {
    return limit ? c10::str('/', *limit) : "";
  };
  return c10::str("epoch ", run_.current_epoch(), out_of(options_.epochs), ", update ",
                  run_.updates(), out_of(options_.config.max_updates));
}

std::optional<double> Display::fraction_done() const {
  const auto ratio = [](auto a, auto b) { return static_cast<double>(a) / static_cast<double>(b); };
  std::optional<double> fraction;
  if (const auto& limit = options_.config.max_updates) fraction = ratio(run_.updates(), *limit);
  if (!options_.epochs) return fraction;
  const int64_t size = run_.task.train_loader->size().value_or(epoch_size_);
  if (size <= 0) return fraction;
  const double of_epoch = std::min(ratio(run_.engine.cursor.position().batch, size), 1.0);
  return std::max(fraction.value_or(0), ratio(run_.progress.epoch + of_epoch, *options_.epochs));
}

void Display::advance(const Tree& step, double samples) {
  if (!bar_) return;
  since_shown_.add(step, samples);
  if (!bar_->advance(samples)) return;
  Metrics values = std::exchange(since_shown_, {}).values();
  values.resize(std::min<size_t>(values.size(), 1));
  values.emplace_back("lr", run_.learning_rate());
  bar_->show({place(), fraction_done(), values});
}

}  // namespace stoker::trainer
