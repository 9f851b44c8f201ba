#include "stoker/memory/plan/probe.h"

#include <c10/util/ScopeExit.h>

#include "stoker/dispatch/graph.h"
#include "stoker/memory/forward_hooks.h"
#include "stoker/memory/forward_snapshot.h"
#include "stoker/memory/offload/weights.h"
#include "stoker/memory/op_watch.h"
#include "stoker/memory/plan/recorder.h"
#include "stoker/ops/deferred.h"
#include "stoker/ops/head_loss.h"

namespace stoker::memory {
namespace {

class RecordedPassage final : public ForwardHooks {
 public:
  RecordedPassage(Recorder& recorder, OffloadedWeights* weights)
      : ForwardHooks(/*packs=*/true),
        recorder_(recorder),
        weights_(weights),
        ops_([&recorder](const OpWatch::Op& op) { recorder.begin_op(op); },
             [&recorder] { recorder.end_op(); }) {}

  dispatch::Unpack pack(const at::Tensor& tensor) override {
    return recorder_.pack(tensor, weights_ ? weights_->pack(tensor) : nullptr);
  }

 private:
  bool on_enter_block(std::span<const at::Tensor> inputs) override {
    recorder_.enter_block(inputs);
    return false;
  }

  void on_leave_block() noexcept override { recorder_.leave_block(); }

  Recorder& recorder_;
  OffloadedWeights* weights_;
  OpWatch ops_;
};

ProbeTarget::Result run_forward(const ProbeTarget& trial, const Tree& batch, Recorder& recorder,
                                ForwardSnapshot& rewind) {
  dispatch::ScopeSettings settings = trial.scope;
  settings.tally = nullptr;
  settings.recomputed_blocks = nullptr;
  const dispatch::Scope scope(dispatch::shared(settings));
  const RecordedPassage passage(recorder, trial.weights.get());
  const ops::HeadLossesAtTheirLargest for_any_labels;
  ProbeTarget::Result result;
  rewind.watch([&] { result = trial.forward(batch); });
  return result;
}

void run_backward(const TrainState& subject, const at::Tensor& loss, Recorder& recorder) {
  if (!loss.requires_grad()) return;
  // A reentrant checkpoint hides its weights from the graph, and the graph may reach other models.
  std::vector<at::Tensor> leaves = dispatch::leaves_of(loss);
  for (const auto& named : subject.model->parameters()) leaves.push_back(named.second);
  const dispatch::GradientsAside aside(leaves);
  const dispatch::GradientHooks hooks(
      leaves, [](size_t /*leaf*/) { return true; },
      [&](size_t leaf) { recorder.take_gradient(leaves[leaf], !is_taken(leaves[leaf])); });
  const dispatch::Autocast off(subject.device.type(), std::nullopt);
  const auto release = c10::make_scope_exit([&] { dispatch::release_graph(loss, 0); });
  subject.host->attempt([&] { widened(loss).backward(); });
}

Profile record(const ProbeTarget& trial, const Tree& batch, Limit limit, bool forgets,
               bool& has_forward_ended) {
  const TrainState& subject = trial.subject;
  ForwardSnapshot rewind(subject, ForwardSnapshot::Pass::measuring);
  for (const auto& named : subject.model->parameters()) {  // It may call backward itself.
    rewind.on_restore(
        [weight = named.second, then = named.second.grad()] { weight.mutable_grad() = then; });
  }
  // The forward function may change its batch in place.
  const Tree copy = batch.map([](const at::Tensor& tensor) {
    const at::Tensor leaf = tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    return tensor.is_leaf() ? leaf : leaf.clone();
  });
  const uint64_t first_node = dispatch::next_node();
  const auto recorder = std::make_shared<Recorder>(
      subject.device, limit, offloadable_weights(*subject.model, subject.device), forgets);
  const auto put_back = [&] {
    recorder->stop();
    if (trial.weights) trial.weights->end_pass();
    rewind.restore();
  };
  Profile profile;
  try {
    ProbeTarget::Result result;
    subject.host->attempt([&] { result = run_forward(trial, copy, *recorder, rewind); });
    dispatch::cut_off_older(result.loss, first_node);
    dispatch::remove_hooks(result.loss, first_node);  // The gradients will be made up.
    recorder->end_forward();
    has_forward_ended = true;
    run_backward(subject, result.loss, *recorder);
    ops::store_deferred_since(first_node);  // As a step within a budget does.
    profile = recorder->finish();
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
  profile.rows = static_cast<int64_t>(batch.leading_size());
  profile.has_visits = trial.weights != nullptr;
  return profile;
}

/// Whether an error may have come of how the pass was run, and another way is worth a try.
bool may_be_ours(const std::exception& error, Host& host) {
  return !dynamic_cast<const c10::OutOfMemoryError*>(&error) && !host.is_interrupt(error);
}

}  // namespace

Profile probe(const ProbeTarget& trial, const Tree& batch, Limit limit) {
  bool has_forward_ended = false;
  try {
    return record(trial, batch, limit, /*forgets=*/true, has_forward_ended);
  } catch (const std::exception& error) {
    // Some derivatives refuse zeros, as that of a solve does.
    if (!has_forward_ended || !may_be_ours(error, *trial.subject.host)) throw;
  }
  return record(trial, batch, limit, /*forgets=*/false, has_forward_ended);
}

const Profile& Estimator::measure(int64_t rows) {
  if (const auto known = measured_.find(rows); known != measured_.end()) return known->second;
  Profile profile = probe(trial_, make_batch_(rows), limit_);
  profile.rows = rows;
  return measured_[rows] = std::move(profile);
}

Profile Estimator::at(int64_t rows) {
  try {
    return climb_to(rows);
  } catch (const std::exception& error) {
    // The forward function may work only on the whole batch.
    if (!may_be_ours(error, *trial_.subject.host)) throw;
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
