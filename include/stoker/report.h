#pragma once

// What `Accelerator::report()` tells of a run.

#include <cstdint>
#include <map>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {
namespace profile {

/// The parts of a run that its time is divided among.
enum class Phase : std::uint8_t {
  warm_up,        ///< The first step's passes, with their checks, planning and compiling.
  wait_for_data,  ///< Waiting for the loader.
  move_batch,     ///< Moving and casting the batch.
  forward,        ///< The forward pass.
  backward,       ///< The backward pass.
  reduce,         ///< The all-reduce, and waiting for other ranks.
  update,         ///< Clipping, the optimizer and the EMA.
  evaluate,       ///< Validation, and any other scope.
  save,           ///< What a checkpoint holds training up for.
  other,          ///< Between the phases, which is mostly the user's own code.
};

/// Work that Stoker's ops did, or spared a step.
enum class Work : std::uint8_t {
  multiplied,       ///< Multiply-adds that matmuls did.
  zero_rows,        ///< Multiply-adds skipped because a row of a gradient was zero.
  ignored_logits,   ///< Multiply-adds skipped because the loss ignores a row.
  unstored_logits,  ///< Bytes of logits that were never stored.
  embedding_rows,   ///< Bytes of embedding gradients that were never touched.
};

/// The name that the report prints for a phase.
std::string_view name_of(Phase phase);

/// The name that the report prints for a kind of work.
std::string_view name_of(Work work);

/// The time of an op that ran torch's kernel, in a mean step.
struct OpTime {
  std::string op;      ///< Its name.
  double seconds = 0;  ///< Over all of its calls in the step.
  double calls = 0;    ///< In the step.
  std::string reason;  ///< Why Stoker left it to torch. Empty if it has no kernel for the op.
};

/// Where a run's time has gone, and what work it was spared.
struct Timing {
  /// The forward pass, backward pass and update of a mean step, among those whose ops were timed.
  struct Sample {
    int64_t steps = 0;              ///< The steps that were sampled.
    double seconds = 0;             ///< The mean step's time.
    double kernel_seconds = 0;      ///< The part of that in Stoker's kernels.
    std::vector<OpTime> torch_ops;  ///< The parts in torch's ops, the longest first.
  };

  int64_t steps = 0;  ///< Backward passes so far.
  /// Whether the times are those of a CPU that queues work for a GPU, and does not wait.
  bool is_of_host = false;
  std::map<Phase, double> phases;  ///< Each phase's seconds in all.
  Sample sample;                   ///< The time within a step.
  std::map<Work, double> work;     ///< What was done or skipped, in all.

  /// The part of a report that tells of time. Empty before the first step. Each line is preceded by
  /// a line break.
  std::string text() const;
};

}  // namespace profile

/// How often an op that Stoker has a kernel for was called.
struct OpUse {
  std::string op;        ///< Its name.
  int64_t taken = 0;     ///< Calls that ran Stoker's kernel.
  int64_t declined = 0;  ///< Calls that were left to torch.
  std::string reason;    ///< Why the latest of those was left.
};

/// What is on, what fell back and why, where the time went, and what work was skipped.
struct Report {
  /// One of Stoker's features, such as "precision".
  struct Feature {
    std::string name;   ///< Its name.
    std::string state;  ///< What it does in this run, or why it is off.
  };

  std::vector<Feature> features;  ///< What is on, and what is not.
  std::vector<OpUse> ops;         ///< The calls of each op that Stoker has a kernel for.
  profile::Timing timing;         ///< Where the time went.

  /// A line for each feature, phase and op.
  std::string text() const;

  /// One line: the first few features.
  std::string summary() const;
};

/// Prints the report's `text()`.
std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace stoker
