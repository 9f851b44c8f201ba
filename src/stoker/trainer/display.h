#pragma once

#include "stoker/logging/progress_bar.h"
#include "stoker/trainer/fit_options.h"
#include "stoker/trainer/run.h"

namespace stoker::trainer {

/// What a fit shows of itself on the console, if it is `verbose`.
class Display {
 public:
  Display(Run& run, const FitOptions& options) : run_(run), options_(options) {
    const engine::Context& context = run.engine.context;
    if (context.config.verbose) bar_.emplace(context.attachments.host);
  }

  void advance(const Tree& step, double samples);

  /// For a loader that does not tell its size.
  void set_epoch_size(int64_t batches) { epoch_size_ = batches; }

  void say(const std::string& line) {
    if (bar_) bar_->say(line);
  }
  void say(const Metrics& values) { say(place() + "  " + logging::ProgressBar::text_of(values)); }
  void clear() {
    if (bar_) bar_->clear();
  }

  /// "epoch 2/10, update 130"
  std::string place() const;

 private:
  std::optional<double> fraction_done() const;

  Run& run_;
  const FitOptions& options_;
  std::optional<logging::ProgressBar> bar_;
  Means since_shown_;
  int64_t epoch_size_ = 0;
};

}  // namespace stoker::trainer
