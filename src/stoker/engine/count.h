#pragma once

// How many things a loss is the mean over, when the forward function does not say.

#include <optional>
#include <vector>

#include "stoker/core/tree.h"
#include "stoker/dispatch/op_observer.h"

namespace stoker::engine {

/// The samples in a batch: the size that its tensors lead with, or that its lists have.
struct Samples {
  static Samples in(const Tree& batch);

  double count = 1;
  bool is_guess = false;       ///< The tensors disagree, and `count` is the first one's.
  std::vector<int64_t> sizes;  ///< Those that it could have been.
};

/// The count of the forward pass that runs, on this thread, while this lives.
///
/// For a loss that the model computes from labels, that is the labels that count. Models shift and
/// mask them in their own ways, so they are read off the pass's cross-entropy. If there is none to
/// be seen, they are the batch's "labels" that are not -100. For any other loss it is the samples.
class DefaultCount {
 public:
  /// The batch must outlive this.
  explicit DefaultCount(const Tree& batch) : DefaultCount(batch, batch.find("labels") != nullptr) {}
  DefaultCount(const Tree& batch, bool is_from_labels);

  double value() const;

  /// Nothing if the count is the samples.
  std::optional<double> labels() const;

 private:
  struct Targets {
    double count() const;

    at::Tensor classes;
    at::Tensor class_weights;
    int64_t ignore_index;
  };

  void observe(const dispatch::ObservedOp& op);

  const Tree* batch_;
  std::vector<Targets> seen_;
  std::optional<dispatch::OpObserver> observer_;
};

/// Warns, once, if batches that are weighed against each other differ, and their sizes are guessed.
class GuessedCounts {
 public:
  void note(const Tree& batch);

 private:
  std::optional<Samples> previous_;
  bool has_warned_ = false;
};

}  // namespace stoker::engine
