// How an Accelerator saves and restores itself.

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "stoker/checkpoint/series.h"
#include "stoker/checkpoint/weights.h"
#include "stoker/core/errors.h"
#include "stoker/core/random.h"
#include "stoker/core/span.h"
#include "stoker/engine/accelerator.h"
#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/loop_checker.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/engine/window.h"
#include "stoker/optim/saved.h"
#include "stoker/optim/trainable.h"
#include "stoker/profile/stopwatch.h"

namespace stoker {
namespace {

using checkpoint::Part;
using checkpoint::Parts;

constexpr const char* kRegistered = "registered/";

Stateful saved(DynamicLossScale& scale) {
  return {[&scale] {
            return State::Dict{{"loss_scale", scale.state_dict().loss_scale},
                               {"clean_updates", scale.state_dict().clean_updates}};
          },
          [&scale](const State& state) {
            scale.load_state_dict({state["loss_scale"].number(), state["clean_updates"].count()});
          }};
}

Stateful outside_parameters(const OptimizerRef& optimizer, const ModelRef& model) {
  const auto live = [=] { return optim::outside_parameters(*optimizer, *model); };
  return {[=] { return State::of(live()); },
          [=](const State& state) {
            const c10::NoGradGuard no_grad;
            for (const auto& [name, parameter] : live()) {
              TORCH_CHECK_VALUE(state[name].tensor().sizes() == parameter.sizes(), "'", name,
                                "' is ", state[name].describe(), ", but this run's has shape ",
                                parameter.sizes());
              parameter.copy_(state[name].tensor());
            }
          }};
}

/// A script that saves or loads in evaluation mode is evaluating, and sets the modes itself.
Stateful modes_while_training(const ModelRef& model) {
  const Stateful modes = optim::saved_modes(model);
  return {modes.save, [=](const State& state) {
            if (model->is_training() && state[""].flag()) modes.load(state);
          }};
}

/// Training that goes on without these loses them at its next save.
void warn_of_unused(const Parts& parts, const State& saved, const std::string& source) {
  for (const auto& entry : saved.dict()) {
    const std::string& name = entry.first;
    const bool matters = name == "ema" || name == "scheduler" || name.starts_with(kRegistered);
    if (matters && std::ranges::count(parts, name, &Part::name) == 0) {
      TORCH_WARN("This run has no '", name, "', so that part of ", source, " is not used.");
    }
  }
}

}  // namespace

Stateful Accelerator::saved_counts() {
  return {[this] {
            const UpdateTracker::Counts& counts = tracker_->counts();
            return State::Dict{
                {"updates", counts.updates},
                {"skipped", counts.skipped},
                {"skips_in_a_row", counts.skips_in_a_row},
                {"last_not_finite", counts.last_not_finite},
                {"grad_norm", counts.grad_norm ? State(*counts.grad_norm) : State()},
                {"window", window_->state_dict(optim::parameter_names(*optimizer_, *model_))},
                {"buffers_before_window", has_open_window() ? buffers_.state_dict() : State()}};
          },
          [this](const State& state) {
            const State& norm = state["grad_norm"];
            tracker_->counts() = {state["updates"].count(), state["skipped"].count(),
                                  state["skips_in_a_row"].count(), state["last_not_finite"].text(),
                                  norm.is_none() ? std::nullopt : std::optional(norm.number())};
            window_->load_state_dict(state["window"], optim::parameter_names(*optimizer_, *model_));
            const State* buffers = state.find("buffers_before_window");
            buffers && !buffers->is_none() ? buffers_.load_state_dict(*buffers) : buffers_.drop();
            checker_->close_window();
            abandon_pass();
          }};
}

Parts Accelerator::parts() {
  tracker_->synchronize();
  Parts parts{
      {"model", checkpoint::weights_of(model_)},
      {"added_groups", added_groups_, Part::IfAbsent::ignore},
      {"requires_grad", optim::saved_requires_grad(optimizer_, model_), Part::IfAbsent::ignore},
      {"modes", modes_while_training(model_), Part::IfAbsent::ignore}};
  if (const SchedulerRef& scheduler = attachments_.scheduler) {
    scheduler->undo_manual_steps(*optimizer_);
    parts.push_back({"scheduler", optim::saved(scheduler)});
  }
  parts.push_back({"optimizer", optim::saved(optimizer_, model_)});
  if (Stateful outside = outside_parameters(optimizer_, model_); !outside.save().dict().empty()) {
    parts.push_back({"outside_parameters", std::move(outside)});
  }
  if (attachments_.ema) parts.push_back({"ema", optim::saved(*attachments_.ema)});
  if (loss_scale()) parts.push_back({"loss_scale", saved(*loss_scale()), Part::IfAbsent::ignore});
  parts.insert(parts.end(), registered_.begin(), registered_.end());
  parts.push_back({"accelerator", saved_counts()});
  if (keeper_) parts.push_back({"memory", Stateful::of(*keeper_), Part::IfAbsent::ignore});
  parts.push_back({"data", Stateful::of(cursor_)});
  parts.push_back({"random", global_generators(device_, attachments_.host)});
  if (parallel_) adapt_to_ranks(parts);
  return parts;
}

void Accelerator::register_part(const std::string& name, Stateful object,
                                Part::IfAbsent if_absent) {
  TORCH_CHECK_VALUE(std::ranges::count(registered_, kRegistered + name, &Part::name) == 0,
                    "a state named '", name, "' is registered already; choose another name");
  registered_.push_back({kRegistered + name, std::move(object), if_absent});
}

State Accelerator::state_dict() {
  TORCH_CHECK_VALUE(!std::exchange(is_gathering_, true),
                    "an Accelerator is registered with itself, or with one that it has registered; "
                    "register the others with one of them, and save that one");
  const auto done = c10::make_scope_exit([&] { is_gathering_ = false; });
  return checkpoint::gather(parts());
}

void Accelerator::load_state_dict(const State& state) {
  const auto on_disk = copies_within_budget();
  load_parts(parts(), state.snapshot(), "the state dict");
}

void Accelerator::save(const Path& directory, bool background) {
  save_parts(parts(), directory, background);
}

void Accelerator::save_parts(const Parts& parts, const Path& directory, bool background) {
  TORCH_CHECK_VALUE(!directory.empty(), "the directory's name is empty; use '.' for this one");
  const Span in_trace(phase::kSave);
  const profile::Lap lap(*stopwatch_, profile::Phase::save);
  check_windows_are_closed();
  if (pending_save_.valid()) pending_save_.wait();  // One snapshot in memory at a time.
  const auto on_disk = copies_within_budget();
  const auto snapshot =
      std::make_shared<checkpoint::Snapshot>(checkpoint::gather(parts), false, writers());
  pending_save_ = checkpoint::writer().post([=, directory = absolute(directory)] {
    try {
      snapshot->write_locked(directory);
    } catch (const std::exception& error) {
      if (background) {
        TORCH_WARN("A save in the background failed: ", message_of(error));
      }
      throw;
    }
  });
  if (!background) wait_for_save();
}

void Accelerator::wait_for_save() {
  const profile::Lap lap(*stopwatch_, profile::Phase::save);
  if (pending_save_.valid()) pending_save_.get();
}

void Accelerator::load(const Path& directory) {
  const Path found = checkpoint::locate(directory);
  const auto on_disk = room_for_loading();
  load_parts(parts(), checkpoint::read(found), "the checkpoint " + io::quoted(found));
}

void Accelerator::load_parts(const Parts& parts, const State& saved, const std::string& source) {
  warn_of_unused(parts, saved, source);
  const State* counts = saved.find("accelerator");
  TORCH_CHECK_VALUE(!parallel_ || !counts || (*counts)["window"].is_none(), source,
                    " was saved within an accumulation window, which several ranks cannot take "
                    "up; load it in one process, call flush(), and save it again");
  attachments_.host->without_interrupts([&] {
    const auto settle = [&] {
      if (keeper_) keeper_->settle();
    };
    try {
      State to_train = saved;
      if (const State* weights = saved.find(kTrainingWeights)) to_train.set("model", *weights);
      checkpoint::restore(parts, to_train, source);
    } catch (...) {
      settle();  // What was put back came from a copy too.
      throw;
    }
    settle();
  });
}

}  // namespace stoker
