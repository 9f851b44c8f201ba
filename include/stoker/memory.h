#pragma once

// Fitting a run into memory: plans, recomputation, offloading and measuring. See docs/memory.md.

#include <list>
#include <memory>
#include <span>
#include <unordered_map>

#include "stoker/core/errors.h"
#include "stoker/core/model.h"
#include "stoker/core/tree.h"
#include "stoker/hardware.h"

namespace stoker {

namespace memory {
class OffloadedActivations;
class OffloadedWeights;
class OffloadStore;
}  // namespace memory

/// How a run is to fit its memory, and what it will then need.
struct TrainingPlan {
  /// What is live at the peak, in bytes.
  struct Parts {
    int64_t weights = 0;  ///< With the buffers.
    int64_t gradients = 0;
    int64_t optimizer = 0;  ///< With any EMA.
    int64_t batch = 0;
    int64_t activations = 0;  ///< Saved for backward.
    int64_t working = 0;      ///< In use by ops, or on its way to the device.

    int64_t total() const {
      return weights + gradients + optimizer + batch + activations + working;
    }
  };

  /// Their product is the batch that was asked for.
  int64_t batch_size = 1;
  int64_t grad_accum_steps = 1;
  bool splits_batch = false;

  /// The first calls of blocks in each forward pass, whose activations would stay longest.
  int64_t recomputed_blocks = 0;
  bool offload_optimizer = false;
  bool offload_weights = false;  ///< And their gradients.
  /// If activations are offloaded, how many bytes of them stay.
  std::optional<int64_t> kept_activation_bytes;
  int64_t prefetch_bytes = 0;  ///< Of weights.

  bool use_amp = false;  ///< True only if mixed precision was asked for, or allowed.
  std::optional<int64_t> budget_bytes;
  Parts parts;
  std::string reason;

  int64_t peak_bytes() const { return parts.total(); }
  bool gradient_checkpointing() const { return recomputed_blocks > 0; }
  bool offload_activations() const { return kept_activation_bytes.has_value(); }
  bool offloads() const { return offload_optimizer || offload_weights || offload_activations(); }

  /// Whether a step would do the same under both.
  bool acts_like(const TrainingPlan& other) const;

  /// The reason, and a line for each part.
  std::string text() const;

  State state_dict() const;
  void load_state_dict(const State& state);
};

// Formulas for a transformer that is not built yet. `plan` measures one that is, and is far closer.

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

// Activation checkpointing: a block keeps only its inputs, and runs again when backward needs more.

/// It is kept until backward, so it must own what it captures, or refer only to the model.
using BlockFunction = std::function<Tree(const Tree& inputs)>;

/// Runs `forward(inputs)`, to be recomputed. The gradients are exactly those of a plain call: the
/// second run has the first's random numbers and autocast, finds `module`'s buffers and whatever
/// else it writes to as the first did, and leaves no trace in them.
Tree recomputed(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// Marks a block of a model. It is recomputed under `gradient_checkpointing`, or where the plan
/// for a `memory_budget` says so, and else just run.
Tree block(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// The same for `layer->forward(tensors...)`, where `layer` is a module holder or a shared pointer.
///
///     for (const auto& layer : layers) x = stoker::block(layer, x, mask);
template <class Layer>
at::Tensor block(const Layer& layer, const std::same_as<at::Tensor> auto&... tensors) {
  const auto forward = [layer = layer](const Tree& inputs) mutable -> Tree {
    return [&]<int... Index>(std::integer_sequence<int, Index...>) {
      return layer->forward(*inputs[Index].as<at::Tensor>()...);
    }(std::make_integer_sequence<int, sizeof...(tensors)>());
  };
  return block(ModelRef(layer), forward, Tree::List{Tree(tensors)...}).tensor();
}

// Offloading by hand: from a GPU to RAM and then the disk, and from the CPU to the disk.

/// Of RAMVRAM and RAMVRAMModel. With the CPU as the device, tensors go from RAM to the disk.
struct OffloadOptions {
  c10::Device device = c10::kCUDA;
  /// Of the device's memory. By default 85 for RAMVRAM, and 80 for RAMVRAMModel.
  std::optional<double> max_vram_percent;
  bool pin_memory = true;
  OptionValue budget;  ///< In any form of `memory_budget`. It replaces the percentage.
  std::optional<Path> spill_dir;
  OptionValue ram_budget;  ///< What a GPU may put in RAM before it uses the disk.
};

struct OffloadTraffic {
  int64_t to_device_bytes = 0;
  int64_t from_device_bytes = 0;
  int64_t overlapped_bytes = 0;  ///< Of both, what was copied beside the computation.
};

/// A store of tensors that keeps the most recently used on the device, up to a limit, and offloads
/// the rest. An unknown id throws c10::IndexError. One thread at a time may use it.
class RAMVRAM {
 public:
  struct Stats {
    int64_t on_device = 0;
    int64_t offloaded = 0;
    int64_t device_bytes = 0;
    int64_t offloaded_bytes = 0;
    int64_t limit_bytes = 0;
    int64_t offloads = 0;
    int64_t restores = 0;
  };

  explicit RAMVRAM(const OffloadOptions& options = {});
  ~RAMVRAM();
  RAMVRAM(RAMVRAM&&) noexcept;
  RAMVRAM& operator=(RAMVRAM&&) noexcept;

  /// Keeps a detached copy. One that is larger than the limit is offloaded at once.
  int64_t store(const at::Tensor& tensor);

  /// The stored tensor itself, on the device. Changes to it are kept until it is next offloaded.
  /// Throws c10::OutOfMemoryError if it is larger than the limit.
  at::Tensor get(int64_t id);

  void offload(int64_t id);
  void restore(int64_t id) { get(id); }
  void remove(int64_t id);
  void clear();

  /// The id of the least recently used, or nothing if none was on the device.
  std::optional<int64_t> offload_oldest();

  bool contains(int64_t id) const { return entries_.contains(id); }
  const Stats& stats() const { return stats_; }

  /// What is on the device, in percent of the budget, or without one, of the device's memory.
  double usage() const;

  std::string report() const;

 private:
  struct Entry;

  Entry& entry_of(int64_t id);
  std::vector<at::Tensor> copy_out(const at::Tensor& dense);
  void make_room(int64_t bytes);
  void count(const Entry& entry, int sign);

  std::shared_ptr<memory::OffloadStore> store_;
  int64_t whole_bytes_;
  std::unordered_map<int64_t, std::unique_ptr<Entry>> entries_;
  std::list<int64_t> uses_;  ///< Of those on the device, oldest first.
  Stats stats_;
  int64_t next_id_ = 1;
};

/// Runs a model whose weights and gradients stay offloaded, and are copied to the device op by op.
/// Saved activations beyond a quarter of the limit leave too. The model's own parameters suit any
/// optimizer.
///
///     stoker::RAMVRAMModel offloaded(model, {.device = torch::kCPU, .budget = "2GiB"});
///     offloaded.run([&](const stoker::Tree& x) { return model->forward(x); }, inputs);
class RAMVRAMModel {
 public:
  /// Throws, with the model as it was, if the limit cannot hold its largest weight twice over.
  explicit RAMVRAMModel(ModelRef model, const OffloadOptions& options = {});

  /// `forward` on the inputs, moved to the device. It and its backward pass throw
  /// c10::OutOfMemoryError if they go past the limit.
  Tree run(const std::function<Tree(const Tree& inputs)>& forward, const Tree& inputs);

  const ModelRef& get_model() const { return model_; }
  c10::Device device() const;
  int64_t limit_bytes() const { return limit_bytes_; }
  OffloadTraffic traffic() const;
  std::string report() const;

 private:
  ModelRef model_;
  int64_t limit_bytes_;
  std::shared_ptr<memory::OffloadStore> store_;
  std::shared_ptr<memory::OffloadedWeights> weights_;
  std::shared_ptr<memory::OffloadedActivations> activations_;
};

/// Measures the memory of all live tensors on a device, by phase. Trackers may overlap. On a GPU
/// they reset torch's own peak.
class MemoryTracker {
 public:
  struct Phase {
    std::string name;
    int64_t peak_bytes = 0;
    int64_t delta_bytes = 0;  ///< What is live at its end, less what was at its start.
  };

  struct Result {
    int64_t peak_bytes = 0;
    int64_t delta_bytes = 0;
    int64_t capacity_bytes = 0;  ///< Of the device, or of the RAM within any container's limit.
    std::vector<Phase> phases;   ///< A name that came again has its highest peak and summed delta.
  };

  /// By default, the best device present.
  explicit MemoryTracker(std::optional<at::Device> device = std::nullopt);
  ~MemoryTracker();

  /// The pool does not know of CPU tensors from before Stoker's first use. Those among `earlier`
  /// are counted too, until a phase begins without them.
  void start(std::span<const at::Tensor> earlier = {});

  /// Ends any phase, and begins one. An empty name begins none.
  void phase(std::string name);

  Result stop();

  /// Empty between phases.
  const std::string& present_phase() const { return present_.name; }
  bool is_running() const { return meter_ != nullptr; }

 private:
  class PhaseMeter;

  void end_phase();

  at::Device device_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> earlier_;
  std::unique_ptr<PhaseMeter> meter_;
  Phase present_;
  Result result_;
};

/// The bytes of a model's parameters, with tied ones once.
int64_t estimate_model_memory(const ModelRef& model);

/// Gives memory that no tensor uses back to the system, on the CPU and on any GPU.
void empty_cache();

}  // namespace stoker
