#pragma once

#include <bitset>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "stoker/core/model.h"
#include "stoker/optim/update.h"
#include "stoker/precision.h"

namespace stoker::engine {

/// What became of each update: the counts, the latest norm and the loss scale.
///
/// The outcome of an update on a GPU is left pending, so that the CPU need not wait. Whatever
/// depends on it synchronizes first.
class UpdateTracker {
 public:
  /// An update throws once this many in a row have been skipped, with any loss scale at its
  /// minimum.
  static constexpr int64_t kMaxSkipsInARow = 100;

  struct Counts {
    int64_t updates = 0;
    int64_t skipped = 0;
    int64_t skips_in_a_row = 0;
    std::string last_not_finite;
    std::optional<double> grad_norm;
  };

  UpdateTracker(ModelRef model, const std::optional<LossScaleConfig>& loss_scale);
  /// Synchronizes, since the optimizer and its companions live on.
  ~UpdateTracker();
  UpdateTracker(const UpdateTracker&) = delete;
  UpdateTracker& operator=(const UpdateTracker&) = delete;

  /// Returns whether the update was made.
  bool record(const optim::UpdateResult& result);

  void set_pending(std::unique_ptr<optim::QueuedUpdate> update) { pending_ = std::move(update); }

  /// Gives what takes back anything else that was done on the strength of the pending update.
  void if_skipped(std::function<void()> take_back) { if_skipped_ = std::move(take_back); }

  void synchronize();

  Counts& counts();

  /// Null if the loss is not scaled.
  DynamicLossScale* loss_scale();

  /// What the loss is multiplied by.
  double scale_of_loss() { return loss_scale() ? loss_scale()->loss_scale() : 1; }

  /// The counts.
  State state_dict();
  void load_state_dict(const State& state);

  // These do not wait.
  bool is_pending() const { return pending_ != nullptr; }
  int64_t updates_at_most() const { return counts_.updates + (pending_ ? 1 : 0); }
  int64_t attempts() const { return updates_at_most() + counts_.skipped; }

  /// For one of the last few attempts, counted from 1, that is not pending.
  bool was_skipped(int64_t attempt) const;

 private:
  void record_skip(const at::Tensor& parameter);

  ModelRef model_;
  std::optional<DynamicLossScale> loss_scale_;
  Counts counts_;
  std::bitset<64> latest_skips_;  ///< Bit 0 is of the last attempt that was recorded.
  bool has_warned_ = false;
  std::unique_ptr<optim::QueuedUpdate> pending_;
  std::function<void()> if_skipped_;
};

}  // namespace stoker::engine
