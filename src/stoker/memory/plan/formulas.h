#pragma once

// For a transformer that is not built yet. `plan` measures one that is, and is far closer.

#include "stoker/hardware/memory_profile.h"
#include "stoker/memory/plan/plan.h"

namespace stoker {

/// The defaults are for AdamW, a feed-forward layer four times as wide as the model, and fused
/// attention.
struct FormulaOptions {
  int64_t vocab_size = 0;  ///< Of a language model's head. 0 leaves the logits out.
  bool gradient_checkpointing = false;
  bool use_amp = false;
  int64_t grad_accum_steps = 1;
  /// What a layer saves for each token, in multiples of `d_model`.
  double saved_widths = 16;
  /// Numbers that the optimizer keeps for each weight.
  double optimizer_states = 2;
};

/// The peak of a whole update, in bytes.
int64_t estimate_training_vram(int64_t model_bytes, int64_t batch_size, int64_t max_len,
                               int64_t d_model, int64_t total_layers,
                               const FormulaOptions& options = {});

/// The largest batch that the estimate puts within the budget, which by default is 90% of what is
/// free on the best device. Throws c10::ValueError if there is none.
int64_t suggest_batch_size(int64_t model_bytes, int64_t max_len, int64_t d_model,
                           int64_t total_layers, const OptionValue& budget = {},
                           const FormulaOptions& options = {});

/// Keeps the batch: by accumulation if that is enough, and else with recomputation too. The budget
/// is by default 90% of what the profile has free. Throws c10::ValueError if nothing fits.
TrainingPlan plan_training(const MemoryProfile& profile, int64_t model_bytes, int64_t batch_size,
                           int64_t max_len, int64_t d_model, int64_t total_layers,
                           const OptionValue& budget = {}, FormulaOptions options = {});

}  // namespace stoker
