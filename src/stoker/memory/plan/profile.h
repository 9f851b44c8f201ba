#pragma once

#include <cstdint>
#include <vector>

#include "stoker/memory.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

/// What one forward and backward pass does with memory, from which the peak of any plan follows.
///
/// Time is cut into moments, at each tensor that is saved or read back. A moment has only what is
/// in use; saved tensors that lie idle, and finished gradients, are listed beside it.
struct Profile {
  static constexpr int kNone = -1;

  struct Moment {
    int64_t start_bytes;
    int64_t peak_bytes;
    int64_t weight_bytes;  ///< Of the weights that its ops read.
  };

  /// A saved tensor's idle time, over the moments [begin, end).
  struct IdleSpan {
    int64_t bytes;
    int begin;
    int end;
    int block;     ///< The one that alone saved it, if any.
    int input_of;  ///< The first block that was handed it, if any.
  };

  struct Gradient {
    int64_t bytes;
    int ready;  ///< The first moment after it was made.
    bool can_offload;
  };

  struct Block {
    int begin;
    int end = 0;
    int replay = kNone;       ///< The moment in which backward first needs it.
    int done = 0;             ///< The first moment after it last does.
    int64_t input_bytes = 0;  ///< Of inputs that nothing saves unless it is recomputed.
    int64_t weight_bytes = 0;
    int64_t flops = 0;
    bool are_inputs_changed = false;  ///< In place, so that it cannot be run on them again.
  };

  int64_t rows = 1;
  int64_t output_bytes = 0;        ///< What is left when the pass is over.
  int64_t need_bytes = 0;          ///< What measuring it took.
  bool has_weight_copies = false;  ///< Of offloaded weights, which the moments then include.
  bool is_exact = true;
  bool has_batch_norm = false;  ///< In the model or beside it.
  std::vector<Moment> moments;
  std::vector<IdleSpan> idle_spans;
  std::vector<Gradient> gradients;
  std::vector<Block> blocks;

  /// The peak of the pass as it was written, without gradients.
  int64_t activation_peak_bytes() const;
};

/// The profile at `rows`, from two at smaller sizes: each size is affine in the batch's.
Profile extrapolate(const Profile& smaller, const Profile& larger, int64_t rows);

/// Works out the peak of a whole update under any plan, from one profile.
class PeakSimulator {
 public:
  struct Result {
    TrainingPlan::Parts parts;
    int64_t offloaded_activation_bytes = 0;
  };

  /// The batch of `batch_bytes` is run in `pieces` of the profile's size. Both arguments that are
  /// references must outlive this.
  PeakSimulator(const Profile& profile, const StaticMemory& static_memory, int64_t batch_bytes,
                int64_t pieces, bool accumulates);

  /// Reads only what the plan recomputes and offloads.
  Result under(const TrainingPlan& plan) const;

  /// What a block saves and no other does.
  int64_t saved_bytes(size_t block) const { return replays_[block].saved_bytes; }

 private:
  struct Replay {
    int64_t peak_bytes = 0;  ///< Beyond what was live when it began.
    int64_t saved_bytes = 0;
  };

  std::vector<int64_t> gradients_under(const TrainingPlan& plan) const;
  std::vector<int64_t> working_under(const TrainingPlan& plan) const;

  const Profile& profile_;
  const StaticMemory& static_memory_;
  int64_t batch_bytes_;
  int64_t pieces_;
  bool accumulates_;
  std::vector<Replay> replays_;
};

/// The weights and the optimizer's state that a plan leaves on the device.
TrainingPlan::Parts held_under(const TrainingPlan& plan, const StaticMemory& static_memory);

}  // namespace stoker::memory
