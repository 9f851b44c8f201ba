#pragma once

#include "stoker/trainer.h"

namespace stoker::trainer {

/// Calls a Trainer's own hooks and its add-ons', in their order.
class Callbacks {
 public:
  explicit Callbacks(Trainer& trainer) : trainer_(trainer) {}

  void add(std::shared_ptr<AddOn> add_on) { add_ons_.push_back(std::move(add_on)); }

  Tree run_batch(const Tree& batch) const { return run_batch_within(add_ons_.size(), batch); }

  void logging(const Tree& step) const {
    trainer_.logging(step);
    notify(&AddOn::logging, step);
  }

  void notify(auto event, const auto&... arguments) const {
    for (const auto& add_on : add_ons_) std::invoke(event, *add_on, trainer_, arguments...);
  }

 private:
  Tree run_batch_within(size_t add_ons, const Tree& batch) const {
    if (add_ons == 0) return trainer_.run_batch(batch);
    return add_ons_[add_ons - 1]->run_batch(
        trainer_, batch, [&](const Tree& passed) { return run_batch_within(add_ons - 1, passed); });
  }

  Trainer& trainer_;
  std::vector<std::shared_ptr<AddOn>> add_ons_;
};

}  // namespace stoker::trainer
