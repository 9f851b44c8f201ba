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
  warm_up,  ///< The first step's passes, with their checks, planning and compiling.
  wait_for_data,
  move_batch,
  forward,
  backward,
  reduce,
  update,
  evaluate,
  save,
  other,  ///< Between the phases, which is mostly the user's own code.
};

/// Work that Stoker's ops did, or spared a step.
enum class Work : std::uint8_t {
  multiplied,       ///< Multiply-adds that matmuls did.
  zero_rows,        ///< Multiply-adds skipped because a row of a gradient was zero.
  ignored_logits,   ///< Multiply-adds skipped because the loss ignores a row.
  unstored_logits,  ///< Bytes of logits that were never stored.
  embedding_rows,   ///< Bytes of embedding gradients that were never touched.
};

std::string_view name_of(Phase phase);
std::string_view name_of(Work work);

/// One of torch's ops whose arithmetic torch did, in a mean step.
struct OpTime {
  std::string op;
  double seconds = 0;
  double calls = 0;
  std::string reason;  ///< Why Stoker left it to torch. Empty if it has no kernel for the op.
};

/// Where a run's time has gone, and what work it was spared.
struct Timing {
  /// The forward pass, backward pass and update of a mean step, among those whose ops were timed.
  struct Sample {
    int64_t steps = 0;
    double seconds = 0;
    double kernel_seconds = 0;      ///< In Stoker's kernels.
    std::vector<OpTime> torch_ops;  ///< The longest first.
  };

  int64_t steps = 0;
  bool is_of_host = false;         ///< Of a host that queues work for a GPU, and does not wait.
  std::map<Phase, double> phases;  ///< Seconds in all.
  Sample sample;
  std::map<Work, double> work;

  /// Empty before the first step. Each line is preceded by a line break.
  std::string text() const;
};

}  // namespace profile

/// How often an op that Stoker has a kernel for was called.
struct OpUse {
  std::string op;
  int64_t taken = 0;     ///< Calls that ran Stoker's kernel.
  int64_t declined = 0;  ///< Calls that were left to torch.
  std::string reason;    ///< Why the latest of those was.
};

/// What is on, what fell back and why, where the time went, and what work was skipped.
struct Report {
  struct Feature {
    std::string name;
    std::string state;
  };

  std::vector<Feature> features;
  std::vector<OpUse> ops;
  profile::Timing timing;

  /// A line for each feature, phase and op.
  std::string text() const;

  /// One line: the first few features.
  std::string summary() const;
};

std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace stoker
