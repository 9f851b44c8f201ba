#include <cmath>

#include "stoker/memory.h"
#include "stoker/memory/plan/budget.h"

namespace stoker {
namespace {

using memory::in_units;

/// What a layer's backward has in use beside what it saved, in multiples of `d_model`.
constexpr double kWorkingWidths = 5;
/// The residual stream and the norms stay in fp32.
constexpr double kAmpShare = 0.58;

struct Transformer {
  Transformer(int64_t model_bytes, int64_t max_len, int64_t d_model, int64_t total_layers)
      : model_bytes(model_bytes), max_len(max_len), d_model(d_model), layers(total_layers) {
    at_least(0).check("model_bytes", model_bytes);
    at_least(1).check("max_len", max_len);
    at_least(1).check("d_model", d_model);
    at_least(1).check("total_layers", total_layers);
  }

  TrainingPlan::Parts parts(int64_t batch_size, const FormulaOptions& options) const;

  int64_t model_bytes, max_len, d_model, layers;
};

TrainingPlan::Parts Transformer::parts(int64_t batch_size, const FormulaOptions& options) const {
  at_least(1).check("batch_size", batch_size);
  at_least(0).check("vocab_size", options.vocab_size);
  at_least(1).check("grad_accum_steps", options.grad_accum_steps);
  above(0).check("saved_widths", options.saved_widths);
  at_least(0).check("optimizer_states", options.optimizer_states);
  const auto bytes = [](double number) { return std::llround(std::min(number, 1e18)); };
  const double per_token = static_cast<double>(batch_size) * static_cast<double>(max_len) * 4;
  const double width = per_token * static_cast<double>(d_model);
  const double share = options.use_amp ? kAmpShare : 1;
  const double layer = width * options.saved_widths * share;
  const double logits = per_token * static_cast<double>(options.vocab_size) * share;
  const double in_use = width * kWorkingWidths * share;
  const bool recomputes = options.gradient_checkpointing;

  TrainingPlan::Parts parts{
      .weights = model_bytes,
      .gradients = options.grad_accum_steps > 1 ? model_bytes : 0,
      .optimizer = bytes(static_cast<double>(model_bytes) * options.optimizer_states),
      .activations = bytes(static_cast<double>(layers) * (recomputes ? width : layer)),
      .working = bytes(std::max(logits, in_use + (recomputes ? layer : 0)))};
  // Gradients grow as activations shrink, so the peak is at one end of backward or the other.
  TrainingPlan::Parts at_end = parts;
  at_end.gradients = model_bytes;
  at_end.activations = bytes(layer);
  at_end.working = bytes(in_use);
  return at_end.total() > parts.total() ? at_end : parts;
}

int64_t limit_for(const MemoryProfile& profile, const OptionValue& budget) {
  const c10::Device device = profile.device ? profile.device->device : c10::kCPU;
  const int64_t free = profile.device ? profile.device->free_bytes : profile.available_ram_bytes;
  return memory::budget_bytes("budget", budget, device, /*is_capped=*/false)
      .value_or(free / 10 * 9);
}

[[noreturn]] void refuse(int64_t limit, int64_t smallest, const char* remedy) {
  TORCH_CHECK_VALUE(false, "even a batch of 1 needs about '", memory::as_budget(smallest),
                    "', and there is ", in_units(limit), "; ", remedy);
}

}  // namespace

int64_t estimate_training_vram(int64_t model_bytes, int64_t batch_size, int64_t max_len,
                               int64_t d_model, int64_t total_layers,
                               const FormulaOptions& options) {
  return Transformer(model_bytes, max_len, d_model, total_layers)
      .parts(batch_size, options)
      .total();
}

int64_t suggest_batch_size(int64_t model_bytes, int64_t max_len, int64_t d_model,
                           int64_t total_layers, const OptionValue& budget,
                           const FormulaOptions& options) {
  const Transformer model(model_bytes, max_len, d_model, total_layers);
  const int64_t limit = limit_for(detect_memory(), budget);
  const auto need = [&](int64_t size) { return model.parts(size, options).total(); };
  if (need(1) > limit) refuse(limit, need(1), "set gradient_checkpointing, or use memory_budget");
  int64_t size = 1;
  for (int64_t step = int64_t{1} << 40; step > 0; step /= 2) {
    if (need(size + step) <= limit) size += step;
  }
  return size;
}

TrainingPlan plan_training(const MemoryProfile& profile, int64_t model_bytes, int64_t batch_size,
                           int64_t max_len, int64_t d_model, int64_t total_layers,
                           const OptionValue& budget, FormulaOptions options) {
  const Transformer model(model_bytes, max_len, d_model, total_layers);
  const int64_t limit = limit_for(profile, budget);
  const int64_t plain = model.parts(batch_size, options).total();
  const FormulaOptions given = options;
  for (const bool recomputes : {given.gradient_checkpointing, true}) {
    options.gradient_checkpointing = recomputes;
    for (int64_t pieces = 1; pieces <= batch_size; ++pieces) {
      if (batch_size % pieces != 0) continue;
      options.grad_accum_steps = given.grad_accum_steps * pieces;
      const TrainingPlan::Parts parts = model.parts(batch_size / pieces, options);
      if (parts.total() > limit) continue;
      std::string reason =
          c10::str("By formula, the batch needs ", in_units(plain), " of ", in_units(limit), ".");
      if (plain > limit) {
        reason += c10::str(" In micro-batches of ", batch_size / pieces,
                           recomputes ? ", with every layer recomputed," : "", " it needs ",
                           in_units(parts.total()), ".");
      }
      return {.batch_size = batch_size / pieces,
              .grad_accum_steps = options.grad_accum_steps,
              .splits_batch = pieces > 1,
              .recomputed_blocks = recomputes ? total_layers : 0,
              .use_amp = options.use_amp,
              .budget_bytes = limit,
              .parts = parts,
              .reason = std::move(reason)};
    }
  }
  refuse(limit, model.parts(1, options).total(),
         "build the model and set memory_budget, which can offload it");
}

}  // namespace stoker
