#pragma once

#include <map>

#include "stoker/core/tree.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/plan/profile.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

class ForwardHooks;
class OffloadedWeights;
class OffloadManager;
class Recorder;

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

/// Measures the forward and backward pass that this thread runs while it lives. That is a real one,
/// with the results that it would have unmeasured. Idle saved tensors wait in the store.
class LiveProbe {
 public:
  LiveProbe(const TrainState& train_state, OffloadManager& offload, Limit limit);
  ~LiveProbe();
  LiveProbe(const LiveProbe&) = delete;
  LiveProbe& operator=(const LiveProbe&) = delete;

  void end_forward();
  Profile finish();

 private:
  std::shared_ptr<OffloadedWeights> weights_;
  std::vector<at::Tensor> leaves_;
  /// One for each leaf. A loop that freed them between its passes would seem to need less.
  std::vector<at::Tensor> older_gradients_;
  std::shared_ptr<Recorder> recorder_;
  std::unique_ptr<ForwardHooks> forward_hooks_;
  std::optional<dispatch::GradientHooks> gradient_hooks_;
};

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
