#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "stoker/core/host.h"
#include "stoker/core/model.h"
#include "stoker/core/tree.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optim/scheduler.h"
#include "stoker/precision/loss_scale.h"
#include "stoker/precision/precision.h"
#include "stoker/runtime/scope.h"
#include "stoker/train/config.h"
#include "stoker/train/loss.h"
#include "stoker/train/report.h"

namespace stoker {

class Window;

/// The optional companions of an Accelerator. They must outlive it.
struct Attachments {
  SchedulerRef scheduler;
  EMA* ema = nullptr;
  std::optional<at::Device> device;  ///< By default, the best one present.
  std::shared_ptr<Host> host = std::make_shared<Host>();
  /// Scales the loss in any precision. Without it, fp16 is scaled with the defaults.
  std::optional<LossScaleConfig> loss_scale;
};

/// Runs training steps of a model and its optimizer on Stoker's tuned path.
///
///     stoker::Accelerator accelerator(model, optimizer, {.grad_accum_steps = 4});
///     accelerator.step({inputs, labels}, [&](const stoker::Tree& batch) {
///       return torch::nn::functional::cross_entropy(model->forward(batch[0]), batch[1]);
///     });
///
/// One thread at a time may use an Accelerator. Any exception from `step`, `backward`, `update` or
/// `flush` discards the open accumulation window and leaves the Accelerator usable.
class Accelerator {
 public:
  /// Returns a mean loss, {mean loss, count}, or a dict with "loss" and perhaps "count".
  using Forward = std::function<Tree(const Tree& batch)>;

  /// An update throws once this many in a row have been skipped, with any loss scale at its
  /// minimum.
  static constexpr int64_t kMaxSkipsInARow = 100;

  /// Moves the model to the device. Throws, with nothing changed, if the arguments do not fit.
  Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config = {},
              Attachments attachments = {});

  Accelerator(Accelerator&&) = default;
  Accelerator& operator=(Accelerator&&) = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;

  /// Forward and backward on one micro-batch, then the update if that fills the window.
  /// Returns the loss: detached, unscaled, 0-dimensional and at least fp32.
  at::Tensor step(const Tree& batch, const Forward& forward);

  /// The first half of `step`, for a mean loss that was computed inside `scope()`.
  void backward(const at::Tensor& loss, double count = 1, bool retain_graph = false);

  /// The second half: updates weights, schedule and EMA, if the window is full.
  void update();

  /// Updates on whatever the window holds.
  void flush();

  /// Drops whatever the window holds.
  void discard();

  /// Flushes, and steps a scheduler whose interval is the epoch.
  void end_epoch();

  /// Stoker's kernels and precision for any other code on this thread, for as long as the result
  /// lives.
  [[nodiscard]] runtime::Scope scope() const { return runtime::Scope(scope_settings_); }

  const std::shared_ptr<const runtime::ScopeSettings>& scope_settings() const {
    return scope_settings_;
  }

  Report report() const;

  Model& model() const { return *model_; }
  Optimizer& optimizer() const { return *optimizer_; }
  const AcceleratorConfig& config() const { return config_; }
  at::Device device() const { return device_; }
  const Precision& precision() const { return precision_; }

  /// Null if the loss is not scaled.
  DynamicLossScale* loss_scale() { return loss_scale_ ? &*loss_scale_ : nullptr; }

  int64_t updates() const { return updates_; }
  int64_t skipped() const { return skipped_; }

  /// Of the latest window's mean gradient, before clipping. Nothing before the first.
  std::optional<double> grad_norm() const { return grad_norm_; }

  /// What the latest step's forward function returned, detached.
  const Tree& last_output() const { return last_output_; }

  /// For `verify`, which compares runs that would otherwise draw different masks.
  void turn_dropout_off();

 private:
  void discarding_window_on_error(c10::function_ref<void()> work);
  void accumulate(const Loss& loss, bool retain_graph);
  double loss_factor() const { return loss_scale_ ? loss_scale_->loss_scale() : 1; }
  void apply_window();
  void note_skip(const at::Tensor& parameter);

  ModelRef model_;
  OptimizerRef optimizer_;
  AcceleratorConfig config_;
  Attachments attachments_;
  at::Device device_;
  Precision precision_;
  std::optional<DynamicLossScale> loss_scale_;
  std::shared_ptr<const runtime::ScopeSettings> scope_settings_;
  std::shared_ptr<Window> window_;
  std::shared_ptr<void> hold_on_ema_;

  Tree last_output_;
  std::optional<double> grad_norm_;
  int64_t updates_ = 0;
  int64_t skipped_ = 0;
  int64_t skips_in_a_row_ = 0;
  bool has_warned_of_skips_ = false;
  std::string last_not_finite_;
  std::string update_method_;
};

}  // namespace stoker
