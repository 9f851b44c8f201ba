#pragma once

#include <map>

#include "stoker/core/tree.h"
#include "stoker/dispatch/scope.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/plan/profile.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

class OffloadedWeights;

/// A way to run the model's forward pass.
struct ProbeTarget {
  struct Result {
    at::Tensor loss;
    Tree kept;  ///< What the step holds on to.
  };

  const TrainState& train_state;
  const dispatch::ScopeSettings& scope;
  std::function<Result(const Tree& batch)> forward;
  std::shared_ptr<OffloadedWeights> weights;  ///< Null unless they are offloaded now.
};

/// Measures one forward and backward pass, with memory only for the tensors that an op is using.
/// Every tensor and generator is left as it was, and no gradient hook is called. Past the limit,
/// throws c10::OutOfMemoryError.
Profile probe(const ProbeTarget& target, const Tree& batch, Limit limit);

/// Profiles of any batch size, from passes that need far less memory than that size would.
class Estimator {
 public:
  Estimator(const ProbeTarget& target, std::function<Tree(int64_t rows)> make_batch, Limit limit)
      : target_(target), make_batch_(std::move(make_batch)), limit_(limit) {}

  Profile at(int64_t rows);

 private:
  const Profile& measure(int64_t rows);
  Profile climb_to(int64_t rows);

  const ProbeTarget& target_;
  std::function<Tree(int64_t)> make_batch_;
  Limit limit_;
  std::map<int64_t, Profile> measured_;
};

}  // namespace stoker::memory
