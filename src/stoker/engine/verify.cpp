#include "stoker/verify.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>
#include <unordered_map>

#include "stoker/allocator/pool.h"
#include "stoker/core/random.h"
#include "stoker/engine/engine.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/optim/norm.h"

namespace stoker {
namespace {

using namespace engine;

using Tensors = std::vector<at::Tensor>;
using BatchRange =
    std::pair<size_t, size_t>;  // The numbers of its first batch and one past its last.

Tensors state_of(const Model& model) {
  Tensors tensors;
  for (const auto& group : {model.parameters(), model.buffers()}) {
    for (const auto& named : group) tensors.push_back(named.second);
  }
  return tensors;
}

void copy_state(const Tensors& from, const Model& to) {
  const c10::NoGradGuard no_grad;
  const Tensors targets = state_of(to);
  TORCH_CHECK_VALUE(targets.size() == from.size(), "verify needs copies of one model, but one has ",
                    from.size(), " tensors and another ", targets.size());
  for (size_t i = 0; i < from.size(); ++i) targets[i].copy_(from[i]);
}

Tensors gradients_of(const Optimizer& optimizer) {
  Tensors gradients;
  for (const at::Tensor& parameter : optimizer.parameters()) gradients.push_back(parameter.grad());
  return gradients;
}

/// The floating-point ones, but for any that are not finite by design, as a mask may be.
std::pair<Tensors, Tensors> comparable_buffers(const Model& ours, const Model& plain) {
  std::pair<Tensors, Tensors> found;
  const NamedTensors listed = ours.buffers();
  const std::unordered_map<std::string, at::Tensor> our_buffers(listed.begin(), listed.end());
  for (const auto& [name, buffer] : plain.buffers()) {
    if (!buffer.is_floating_point() || !buffer.to_dense().isfinite().all().item<bool>()) continue;
    const auto twin = our_buffers.find(name);
    const bool matches = twin != our_buffers.end() && twin->second.sizes() == buffer.sizes();
    found.first.push_back(matches ? twin->second : at::Tensor());
    found.second.push_back(buffer);
  }
  return found;
}

/// Raises `worst` to |ours - plain| / |plain|. Anything that is not finite counts as infinite.
void note_error(double& worst, const Tensors& ours, const Tensors& plain) {
  const c10::NoGradGuard no_grad;
  const auto dense = [](const at::Tensor& tensor) { return tensor.to_dense().cpu(); };
  const auto square = [](const at::Tensor& tensor) {
    return tensor.abs().to(at::kDouble).square().sum().item<double>();
  };
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < plain.size(); ++i) {
    if (ours[i].defined() != plain[i].defined()) difference = INFINITY;
    if (!ours[i].defined() || !plain[i].defined()) continue;
    difference += square(dense(ours[i]) - dense(plain[i]));
    size += square(dense(plain[i]));
  }
  const double error = difference == 0 ? 0 : std::sqrt(difference / size);
  worst = std::isfinite(error) ? std::max(worst, error) : std::numeric_limits<double>::infinity();
}

/// The loop that a user writes without Stoker.
class PlainLoop {
 public:
  PlainLoop(Trainee trainee, const AcceleratorConfig& config, at::Device device)
      : trainee_(std::move(trainee)),
        max_grad_norm_(clip_norm_for(config, *trainee_.optimizer)),
        device_(device) {
    trainee_.model->move_to(device);
  }

  const Trainee& trainee() const { return trainee_; }

  /// Leaves the window's mean gradient in the parameters, and returns its losses.
  Tensors accumulate(std::span<const Tree> batches, BatchRange window) {
    Tensors losses;
    double unit = 0;
    double total = 0;
    for (size_t number = window.first; number < window.second; ++number) {
      const Tree batch = batches[number].map([&](const at::Tensor& t) { return t.to(device_); });
      const DefaultCount count(batch);
      const Loss loss = loss_from(trainee_.forward(batch), count);
      loss.validate();
      if (loss.count == 0) continue;
      if (unit == 0) unit = loss.count;
      total += loss.count;
      (loss.mean * (loss.count / unit)).backward();
      losses.push_back(loss.mean.detach().squeeze());
    }
    if (total != unit) scale_gradients(unit / total);
    return losses;
  }

  void update() {
    Tensors norms;
    for (const at::Tensor& gradient : gradients_of(*trainee_.optimizer)) {
      if (gradient.defined() && max_grad_norm_ > 0) {
        norms.push_back(at::linalg_vector_norm(gradient.to_dense()));
      }
    }
    if (!norms.empty()) {
      const auto norm = at::linalg_vector_norm(at::stack(norms)).item<double>();
      scale_gradients(std::min(1.0, max_grad_norm_ / (norm + 1e-6)));
    }
    trainee_.optimizer->step();
    for (const at::Tensor& parameter : trainee_.optimizer->parameters()) {
      parameter.mutable_grad().reset();
    }
  }

 private:
  void scale_gradients(double factor) const {
    for (const at::Tensor& gradient : gradients_of(*trainee_.optimizer)) {
      if (gradient.defined()) gradient.mul_(factor);
    }
  }

  Trainee trainee_;
  double max_grad_norm_;
  at::Device device_;
};

/// Two copies with equal weights, one under an Accelerator whose windows are closed by hand.
class Pair {
 public:
  Pair(const std::function<Trainee()>& make_copy, AcceleratorConfig config,
       const std::shared_ptr<Host>& host)
      : plain(make_copy(), config, choose_device({})),
        ours(make_copy()),
        accelerator(
            ours.model, ours.optimizer, quiet_and_alone(std::move(config)),
            {.host = host,
             .obstacle_to_compiling = "verify cannot compare the dropout masks of compiled code"}) {
    // A budget is still planned for the configured window.
    accelerator.engine().accumulator.set_capacity(std::numeric_limits<int64_t>::max());
    copy_state(state_of(*plain.trainee().model), *ours.model);
  }

  /// Returns the window's losses, and the factor that its gradients still need.
  std::pair<Tensors, double> accumulate_ours(std::span<const Tree> batches, BatchRange window) {
    Tensors losses;
    double unit = 0;
    double total = 0;
    for (size_t number = window.first; number < window.second; ++number) {
      const at::Tensor loss = accelerator.step(batches[number], ours.forward);
      const double count = accelerator.engine().accumulator.last_count();
      if (count == 0) continue;
      if (unit == 0) unit = count;
      total += count;
      losses.push_back(loss);
    }
    return {losses, total == 0 ? 1 : unit / total};
  }

  /// The same, once any loss scale has fallen far enough. The factor undoes that too.
  std::pair<Tensors, double> accumulate_without_overflow(std::span<const Tree> batches,
                                                         BatchRange window) {
    DynamicLossScale* const scale = accelerator.loss_scale();
    if (!scale) return accumulate_ours(batches, window);
    const State random_state = generators.save();
    while (true) {
      auto [losses, factor] = accumulate_ours(batches, window);
      Tensors gradients = gradients_of(*ours.optimizer);
      std::erase_if(gradients, [](const at::Tensor& gradient) { return !gradient.defined(); });
      if (std::isfinite(optim::global_norm(gradients)) || scale->is_at_minimum()) {
        return {std::move(losses), factor / scale->loss_scale()};
      }
      accelerator.discard();
      scale->adjust(/*gradients_are_finite=*/false);
      generators.load(random_state);
      copy_state(state_of(*plain.trainee().model), *ours.model);
    }
  }

  PlainLoop plain;
  Trainee ours;
  Accelerator accelerator;
  Stateful generators = accelerator.engine().context.generators();

 private:
  static AcceleratorConfig quiet_and_alone(AcceleratorConfig config) {
    config.verbose = false;
    config.distributed = false;
    config.mesh = {};
    return config;
  }
};

void measure_errors(Pair pair, std::span<const Tree> batches, std::span<const BatchRange> windows,
                    Verification& result) {
  Context& context = pair.accelerator.engine().context;
  std::shared_ptr<const dispatch::ScopeSettings> plain_scope;
  // A GPU's masks depend on the precision and the layout, and each piece of a batch draws its own.
  if (!pair.accelerator.device().is_cpu() || context.config.split_batch) {
    plain_scope = dispatch::shared({.without_dropout = true});
    dispatch::ScopeSettings settings = *context.scope;
    settings.without_dropout = true;
    context.scope = std::make_shared<dispatch::ScopeSettings>(std::move(settings));
  }
  const Precision& precision = pair.accelerator.precision();
  result.precision = precision.description;
  result.tolerances = is_fp8(precision.coarsest)    ? Verification::k8Bit
                      : is_half(precision.coarsest) ? Verification::k16Bit
                                                    : Verification::kFp32;
  const Trainee& plain = pair.plain.trainee();
  for (const BatchRange& window : windows) {
    const State random_state = pair.generators.save();
    const auto [our_losses, scale] = pair.accumulate_without_overflow(batches, window);
    pair.generators.load(random_state);
    const Tensors plain_losses = [&] {
      const dispatch::Scope scope(plain_scope);
      return pair.plain.accumulate(batches, window);
    }();
    note_error(result.loss_error, our_losses, plain_losses);

    Tensors our_gradients = gradients_of(*pair.ours.optimizer);
    const Tensors plain_gradients = gradients_of(*plain.optimizer);
    for (at::Tensor& gradient : our_gradients) {
      if (gradient.defined()) gradient = widened(gradient) * scale;
    }
    note_error(result.gradient_error, our_gradients, plain_gradients);

    // Adam magnifies the rounding of tiny gradients, so both sides step from the same ones.
    const Tensors our_parameters = pair.ours.optimizer->parameters();
    for (size_t i = 0; i < our_parameters.size(); ++i) {
      const at::Tensor& gradient = plain_gradients[i];
      our_parameters[i].mutable_grad() =
          gradient.defined() ? (gradient / scale).to(our_parameters[i].dtype()) : gradient;
    }
    pair.accelerator.flush();
    pair.plain.update();
    note_error(result.update_error, our_parameters, plain.optimizer->parameters());
    const auto [our_buffers, plain_buffers] = comparable_buffers(*pair.ours.model, *plain.model);
    note_error(result.update_error, our_buffers, plain_buffers);
    copy_state(state_of(*plain.model), *pair.ours.model);
  }
  for (const auto& [name, state] : pair.accelerator.report().features) {
    if (name == "recomputation" || name == "memory budget") {
      result.memory += c10::str(result.memory.empty() ? "" : "; ", name, ": ", state);
    }
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The two sides take turns, so that drift of the machine cancels.
void measure_costs(Pair pair, std::span<const Tree> batches, std::span<const BatchRange> windows,
                   Verification& result) {
  constexpr int kRounds = 3;
  const bool keeps_pages = allocator::pool::keeps_pages();
  const auto restore = c10::make_scope_exit([&] { allocator::pool::set_keeps_pages(keeps_pages); });
  int64_t model_bytes = 0;
  for (const at::Tensor& tensor : state_of(*pair.ours.model)) {
    if (tensor.is_cpu()) model_bytes += tensor.numel() * tensor.element_size();
  }

  struct Side {
    int64_t resting_bytes;
    int64_t peak_bytes = 0;
    std::vector<double> seconds;
  };
  const auto take_turn = [&](Side& side, bool pooled, const auto& update) {
    allocator::pool::set_keeps_pages(pooled);
    allocator::pool::reset_peak();
    const int64_t others = allocator::pool::stats().live_bytes - side.resting_bytes;
    const auto start = std::chrono::steady_clock::now();
    for (const BatchRange& window : windows) update(window);
    synchronize(pair.accelerator.device());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    side.seconds.push_back(elapsed.count() / static_cast<double>(windows.size()));
    side.resting_bytes = allocator::pool::stats().live_bytes - others;
    side.peak_bytes = std::max(side.peak_bytes, allocator::pool::stats().peak_bytes - others);
  };

  Side plain{model_bytes};
  Side ours{model_bytes};
  for (int round = 0; round <= kRounds; ++round) {
    take_turn(plain, false, [&](BatchRange window) {
      pair.plain.accumulate(batches, window);
      pair.plain.update();
    });
    take_turn(ours, keeps_pages, [&](BatchRange window) {
      pair.accumulate_ours(batches, window);
      pair.accelerator.flush();
    });
  }
  // The first round only warms up.
  result.plain_seconds = median({plain.seconds.begin() + 1, plain.seconds.end()});
  result.stoker_seconds = median({ours.seconds.begin() + 1, ours.seconds.end()});
  result.speedup = result.plain_seconds / result.stoker_seconds;
  result.plain_peak_bytes = plain.peak_bytes;
  result.stoker_peak_bytes = ours.peak_bytes;
}

}  // namespace

Verification verify(const std::function<Trainee()>& make_copy, std::span<const Tree> batches,
                    const AcceleratorConfig& config, const std::shared_ptr<Host>& host) {
  config.validate();
  TORCH_CHECK_VALUE(!batches.empty(), "verify needs at least one batch, but got none");
  std::vector<BatchRange> windows;
  const auto length = static_cast<size_t>(config.grad_accum_steps);
  for (size_t first = 0; first < batches.size(); first += length) {
    windows.emplace_back(first, std::min(batches.size(), first + length));
  }

  Verification result;
  const dispatch::Scope plain(nullptr);  // The process may be enabled.
  run_and_restore(global_generators(choose_device({}), host), [&] {
    measure_errors(Pair(make_copy, config, host), batches, windows, result);
    measure_costs(Pair(make_copy, config, host), batches, windows, result);
  });
  result.max_error = std::max({result.loss_error, result.gradient_error, result.update_error});
  result.ok = std::max(result.loss_error, result.update_error) <= result.tolerances.values &&
              result.gradient_error <= result.tolerances.gradients;
  if (config.verbose) host->print(result.text());
  return result;
}

std::string Verification::text() const {
  std::ostringstream text;
  text << "Stoker " << (ok ? "agrees" : "DISAGREES") << " with plain PyTorch\n"
       << "  precision       " << precision << "\n"
       << std::scientific << std::setprecision(1) << "  relative error  " << max_error << " (loss "
       << loss_error << ", gradients " << gradient_error << ", update " << update_error << ")\n"
       << std::fixed << "  time per update " << stoker_seconds * 1e3 << " ms against "
       << plain_seconds * 1e3 << " ms: " << std::setprecision(2) << speedup << "x\n"
       << "  peak memory     " << format_bytes(static_cast<double>(stoker_peak_bytes))
       << " against " << format_bytes(static_cast<double>(plain_peak_bytes));
  if (!memory.empty()) text << "\n  tried with      " << memory;
  return text.str();
}

std::ostream& operator<<(std::ostream& stream, const Verification& verification) {
  return stream << verification.text();
}

}  // namespace stoker
