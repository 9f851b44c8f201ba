#include "stoker/memory/plan/probe.h"

#include <c10/util/ScopeExit.h>

#include "stoker/dispatch/graph.h"
#include "stoker/memory/forward_hooks.h"
#include "stoker/memory/forward_snapshot.h"
#include "stoker/memory/offload/manager.h"
#include "stoker/memory/plan/recorder.h"
#include "stoker/ops/deferred.h"
#include "stoker/ops/head_loss.h"

namespace stoker::memory {
namespace {

class RecordingHooks final : public ForwardHooks {
 public:
  RecordingHooks(Recorder& recorder, OffloadedWeights* weights)
      : ForwardHooks(/*packs=*/true),
        recorder_(recorder),
        weights_(weights),
        ops_(
            dispatch::OpObserver::Purpose::measure,
            [this](const dispatch::ObservedOp& op) {
              if (is_forward()) recorder_.begin_op(op);
            },
            [this](const dispatch::ObservedOp& /*op*/) {
              if (is_forward()) recorder_.end_op();
            }) {}

  dispatch::Unpack pack(const at::Tensor& tensor) override {
    return recorder_.pack(tensor, weights_ ? weights_->pack(tensor) : nullptr);
  }

 private:
  /// A backward pass tells of its weights as it reads them back.
  bool is_forward() const { return dispatch::running_backward() == outer_backward_; }

  bool enter_block(std::span<const at::Tensor> inputs) override {
    recorder_.enter_block(inputs);
    return false;
  }

  void leave_block() noexcept override { recorder_.leave_block(); }

  Recorder& recorder_;
  OffloadedWeights* weights_;
  int outer_backward_ = dispatch::running_backward();
  dispatch::OpObserver ops_;
};

ProbeTarget::Result run_forward(const ProbeTarget& target, const Tree& batch, Recorder& recorder,
                                ForwardSnapshot& snapshot) {
  dispatch::ScopeSettings settings = target.scope;
  settings.tally = nullptr;
  settings.recomputed_blocks = nullptr;
  const dispatch::Scope scope(dispatch::shared(settings));
  const RecordingHooks hooks(recorder, target.weights.get());
  const ops::WorstCaseHeadLossGuard for_any_labels;
  ProbeTarget::Result result;
  snapshot.watch([&] { result = target.forward(batch); });
  return result;
}

void run_backward(const TrainState& train_state, const at::Tensor& loss, Recorder& recorder) {
  if (!loss.requires_grad()) return;
  // A reentrant checkpoint hides its weights from the graph, and the graph may reach other models.
  std::vector<at::Tensor> leaves = dispatch::leaves_of(loss);
  for (const auto& named : train_state.model->parameters()) leaves.push_back(named.second);
  const dispatch::GradientsAside aside(leaves);
  const dispatch::GradientHooks hooks(
      leaves, [](size_t /*leaf*/) { return true; },
      [&](size_t leaf) {
        recorder.take_gradient(leaves[leaf], !is_exclusively_offloaded(leaves[leaf]));
      });
  const dispatch::Autocast off(train_state.device.type(), std::nullopt);
  const auto release = c10::make_scope_exit([&] { dispatch::release_graph(loss, 0); });
  train_state.host->attempt([&] { widened(loss).backward(); });
}

Profile record(const ProbeTarget& target, const Tree& batch, Limit limit, bool frees_idle,
               bool& has_forward_ended) {
  const TrainState& train_state = target.train_state;
  ForwardSnapshot snapshot(train_state, ForwardSnapshot::Purpose::measuring);
  for (const auto& named : train_state.model->parameters()) {  // It may call backward itself.
    snapshot.on_restore(
        [weight = named.second, then = named.second.grad()] { weight.mutable_grad() = then; });
  }
  // The forward function may change its batch in place.
  const Tree copy = batch.map([](const at::Tensor& tensor) {
    const at::Tensor leaf = tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    return tensor.is_leaf() ? leaf : leaf.clone();
  });
  const uint64_t first_node = dispatch::next_node();
  const auto recorder = std::make_shared<Recorder>(
      train_state.device, limit, offloadable_weights(*train_state.model, train_state.device),
      frees_idle);
  const auto put_back = [&] {
    recorder->stop();
    if (target.weights) target.weights->end_pass();
    snapshot.restore();
  };
  Profile profile;
  try {
    ProbeTarget::Result result;
    train_state.host->attempt([&] { result = run_forward(target, copy, *recorder, snapshot); });
    dispatch::cut_off_older(result.loss, first_node);
    dispatch::remove_hooks(result.loss, first_node);  // The gradients will be made up.
    recorder->end_forward();
    has_forward_ended = true;
    run_backward(train_state, result.loss, *recorder);
    ops::store_deferred_since(first_node);  // As a step within a budget does.
    profile = recorder->finish();
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
  profile.rows = static_cast<int64_t>(batch.leading_size());
  profile.has_weight_copies = target.weights != nullptr;
  return profile;
}

/// Whether an error may have come of how the pass was run, and another way is worth a try.
bool may_be_ours(const std::exception& error, Host& host) {
  return !dynamic_cast<const c10::OutOfMemoryError*>(&error) && !host.is_interrupt(error);
}

}  // namespace

Profile probe(const ProbeTarget& target, const Tree& batch, Limit limit) {
  bool has_forward_ended = false;
  try {
    return record(target, batch, limit, /*frees_idle=*/true, has_forward_ended);
  } catch (const std::exception& error) {
    // Some derivatives refuse zeros, as that of a solve does.
    if (!has_forward_ended || !may_be_ours(error, *target.train_state.host)) throw;
  }
  return record(target, batch, limit, /*frees_idle=*/false, has_forward_ended);
}

LiveProbe::LiveProbe(const TrainState& train_state, OffloadManager& offload, Limit limit)
    : weights_(offload.weights()), leaves_(train_state.optimizer->parameters()) {
  offload.end_pass();
  if (weights_) weights_->set_prefetch_bytes(0);
  for (const at::Tensor& leaf : leaves_) older_gradients_.push_back(leaf.grad());
  recorder_ = std::make_shared<Recorder>(
      train_state.device, limit, offloadable_weights(*train_state.model, train_state.device),
      /*frees_idle=*/true, offload.store());
  forward_hooks_ = std::make_unique<RecordingHooks>(*recorder_, weights_.get());
  gradient_hooks_.emplace(
      leaves_, [](size_t /*leaf*/) { return true; },
      [this](size_t i) {
        recorder_->keep_gradient(leaves_[i], !leaves_[i].grad().is_same(older_gradients_[i]));
      });
}

LiveProbe::~LiveProbe() { recorder_->stop(); }

void LiveProbe::end_forward() { recorder_->end_forward(); }

Profile LiveProbe::finish() {
  forward_hooks_.reset();
  gradient_hooks_.reset();
  Profile profile = recorder_->finish();
  profile.has_weight_copies = weights_ != nullptr;
  return profile;
}

const Profile& Estimator::measure(int64_t rows) {
  if (const auto known = measured_.find(rows); known != measured_.end()) return known->second;
  Profile profile = probe(target_, make_batch_(rows), limit_);
  profile.rows = rows;
  return measured_[rows] = std::move(profile);
}

Profile Estimator::at(int64_t rows) {
  try {
    return climb_to(rows);
  } catch (const std::exception& error) {
    // The forward function may work only on the whole batch.
    if (!may_be_ours(error, *target_.train_state.host)) throw;
  }
  return measure(rows);
}

/// Kernels choose their methods by shape, so the nearer the measured sizes, the better the answer.
Profile Estimator::climb_to(int64_t rows) {
  constexpr int64_t kNeverTooMuch = int64_t{32} << 20;
  constexpr int64_t kLargestWorthTheTime = int64_t{1} << 30;
  const Profile* smaller = nullptr;
  const Profile* larger = &measure(std::min<int64_t>(rows, 2));
  while (larger->rows < rows) {
    const int64_t next = std::min(2 * larger->rows, rows);
    if (smaller && !measured_.contains(next)) {
      Profile whole = extrapolate(*smaller, *larger, rows);
      const Profile step = extrapolate(*smaller, *larger, next);
      const int64_t allowed = std::max(whole.activation_peak_bytes() / 3, kNeverTooMuch);
      if (step.need_bytes > std::min(allowed, limit_.room_bytes / 2) ||
          step.activation_peak_bytes() > kLargestWorthTheTime) {
        return whole;
      }
    }
    smaller = std::exchange(larger, &measure(next));
  }
  return *larger;
}

}  // namespace stoker::memory
