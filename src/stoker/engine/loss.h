#pragma once

// Calling a forward function, and reading its loss.

#include "stoker/accelerator.h"
#include "stoker/engine/count.h"

namespace stoker::engine {

/// A micro-batch's mean loss, and the number of things that it is the mean over.
struct Loss {
  at::Tensor mean;
  double count = 1;

  /// Throws unless `mean` is one floating-point number and `count` is finite and not negative.
  void validate() const;
};

/// What a forward function returned, and the loss in that.
struct Outcome {
  Loss loss;
  Tree output;
};

/// Reads what a forward function returned: a loss, a (loss, count) pair, or a dict with "loss" and
/// perhaps "count".
Loss loss_from(const Tree& output, const DefaultCount& otherwise);

/// The count in what a forward function returned, or null.
const Tree* own_count(const Tree& output);

/// Reads a count given as a number or as a tensor of one element.
double count_from(const Tree& count);

/// The batch on the device, in the inputs' precision.
Tree prepared(const Tree& batch, at::Device device, const Precision& precision);

/// Calls `forward`, and reads its result. The loss has its graph, and the output is detached.
Outcome outcome_of(const Forward& forward, const Tree& batch, const Precision& precision);

}  // namespace stoker::engine
