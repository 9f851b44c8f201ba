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

/// How a run is to fit its memory budget, and what it will then need.
struct TrainingPlan {
  /// What is live at the peak, in bytes.
  struct Parts {
    int64_t weights = 0;      ///< The parameters and buffers.
    int64_t gradients = 0;    ///< The parameters' gradients.
    int64_t optimizer = 0;    ///< The optimizer's state, and any EMA.
    int64_t batch = 0;        ///< The batch itself.
    int64_t activations = 0;  ///< Saved for backward.
    int64_t working = 0;      ///< In use by ops, or on its way to the device.

    /// The sum of the parts.
    int64_t total() const {
      return weights + gradients + optimizer + batch + activations + working;
    }
  };

  int64_t batch_size = 1;  ///< The samples of one forward pass.
  /// With `batch_size`, it makes up the batch that was asked for.
  int64_t grad_accum_steps = 1;
  bool splits_batch = false;  ///< Whether a batch runs in pieces, under `split_batch`.

  /// How many blocks are recomputed. They are the first of each forward pass, whose activations
  /// would stay longest.
  int64_t recomputed_blocks = 0;
  bool offload_optimizer = false;  ///< Whether the optimizer's state is offloaded.
  bool offload_weights = false;    ///< Whether weights and their gradients are offloaded.
  /// If activations are offloaded, how many bytes of them stay.
  std::optional<int64_t> kept_activation_bytes;
  int64_t prefetch_bytes = 0;  ///< Offloaded weights that are fetched ahead.

  bool use_amp = false;                 ///< True only if mixed precision was asked for, or allowed.
  std::optional<int64_t> budget_bytes;  ///< The budget that it was made for.
  Parts parts;                          ///< What the peak consists of.
  std::string reason;                   ///< Why the plan is as it is.

  /// The predicted peak of a whole update.
  int64_t peak_bytes() const { return parts.total(); }

  /// Whether any block is recomputed.
  bool gradient_checkpointing() const { return recomputed_blocks > 0; }

  /// Whether saved activations are offloaded.
  bool offload_activations() const { return kept_activation_bytes.has_value(); }

  /// Whether anything is offloaded.
  bool offloads() const { return offload_optimizer || offload_weights || offload_activations(); }

  /// @cond internal
  /// Whether a step would do the same under both.
  bool acts_like(const TrainingPlan& other) const;
  /// @endcond

  /// The reason, and a line for each part.
  std::string text() const;

  /// @cond internal
  State state_dict() const;
  void load_state_dict(const State& state);
  /// @endcond
};

/// The options of the memory formulas. The defaults are for AdamW, a feed-forward layer four times
/// as wide as the model, and fused attention.
struct FormulaOptions {
  int64_t vocab_size = 0;               ///< Of a language model's head. 0 leaves the logits out.
  bool gradient_checkpointing = false;  ///< Whether every layer is recomputed.
  bool use_amp = false;                 ///< Whether it trains in mixed precision.
  int64_t grad_accum_steps = 1;         ///< Micro-batches for each update.
  /// What a layer saves for each token, in multiples of `d_model`.
  double saved_widths = 16;
  /// Numbers that the optimizer keeps for each weight.
  double optimizer_states = 2;
};

/// Estimates the peak bytes of a whole update by formula, for a transformer that is not built yet.
/// `model_bytes` is the size of its parameters. `plan` measures one that is built, and is far
/// closer.
int64_t estimate_training_vram(int64_t model_bytes, int64_t batch_size, int64_t max_len,
                               int64_t d_model, int64_t total_layers,
                               const FormulaOptions& options = {});

/// The largest batch that the estimate puts within the budget, which by default is 90% of what is
/// free on the best device. Throws c10::ValueError if there is none.
int64_t suggest_batch_size(int64_t model_bytes, int64_t max_len, int64_t d_model,
                           int64_t total_layers, const OptionValue& budget = {},
                           const FormulaOptions& options = {});

/// Fits a transformer's batch by formula: with gradient accumulation if that is enough, and else
/// with recomputation too. The budget is by default 90% of what the profile has free. Throws
/// c10::ValueError if nothing fits.
TrainingPlan plan_training(const MemoryProfile& profile, int64_t model_bytes, int64_t batch_size,
                           int64_t max_len, int64_t d_model, int64_t total_layers,
                           const OptionValue& budget = {}, FormulaOptions options = {});

/// The forward pass of a block. It is kept until backward, so it must own what it captures, or
/// refer only to the model.
using BlockFunction = std::function<Tree(const Tree& inputs)>;

/// Activation checkpointing: runs `forward(inputs)`, keeps only the inputs, and runs it again in
/// the backward pass. The gradients are exactly those of a plain call: the second run has the
/// first's random numbers and autocast, finds `module`'s buffers and whatever else it writes to as
/// the first did, and leaves no trace in them.
Tree recomputed(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// Marks a block of a model. It is recomputed under `gradient_checkpointing`, or where the plan
/// for a `memory_budget` says so, and else just run.
Tree block(const ModelRef& module, BlockFunction forward, const Tree& inputs);

/// Marks `layer->forward(tensors...)` as a block, where `layer` is a module holder or a shared
/// pointer.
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

/// The options of RAMVRAM and RAMVRAMModel.
struct OffloadOptions {
  /// Where tensors are used. A GPU offloads to RAM and then the disk, and the CPU to the disk.
  c10::Device device = c10::kCUDA;
  /// The limit, in percent of the device's memory. By default 85 for RAMVRAM, and 80 for
  /// RAMVRAMModel.
  std::optional<double> max_vram_percent;
  bool pin_memory = true;         ///< Whether a GPU's tensors may go to pinned RAM.
  OptionValue budget;             ///< In any form of `memory_budget`. It replaces the percentage.
  std::optional<Path> spill_dir;  ///< The directory for tensors offloaded to disk.
  OptionValue ram_budget;         ///< What a GPU may put in RAM before it uses the disk.
};

/// The bytes that offloading has copied so far.
struct OffloadTraffic {
  int64_t to_device_bytes = 0;    ///< Fetched to the device.
  int64_t from_device_bytes = 0;  ///< Offloaded from it.
  int64_t overlapped_bytes = 0;   ///< Of both, what was copied beside the computation.
};

/// A store of tensors that keeps the most recently used on the device, up to a limit, and offloads
/// the rest. An unknown id throws c10::IndexError. One thread at a time may use it.
class RAMVRAM {
 public:
  /// What the store holds, and has moved.
  struct Stats {
    int64_t on_device = 0;        ///< Tensors on the device.
    int64_t offloaded = 0;        ///< Tensors that are offloaded.
    int64_t device_bytes = 0;     ///< Bytes on the device.
    int64_t offloaded_bytes = 0;  ///< Bytes that are offloaded.
    int64_t limit_bytes = 0;      ///< The most that may be on the device.
    int64_t offloads = 0;         ///< Moves off the device so far.
    int64_t restores = 0;         ///< Moves back to it so far.
  };

  /// Makes an empty store.
  explicit RAMVRAM(const OffloadOptions& options = {});

  /// @cond internal
  ~RAMVRAM();
  RAMVRAM(RAMVRAM&&) noexcept;
  RAMVRAM& operator=(RAMVRAM&&) noexcept;
  /// @endcond

  /// Keeps a detached copy, and returns its id. One that is larger than the limit is offloaded at
  /// once.
  int64_t store(const at::Tensor& tensor);

  /// The stored tensor itself, on the device. Changes to it are kept until it is next offloaded.
  /// Throws c10::OutOfMemoryError if it is larger than the limit.
  at::Tensor get(int64_t id);

  /// Moves a tensor off the device.
  void offload(int64_t id);

  /// Brings a tensor back to the device.
  void restore(int64_t id) { get(id); }

  /// Forgets a tensor.
  void remove(int64_t id);

  /// Forgets every tensor.
  void clear();

  /// Offloads the least recently used tensor. Returns its id, or nothing if none was on the device.
  std::optional<int64_t> offload_oldest();

  /// Whether it has a tensor with this id.
  bool contains(int64_t id) const { return entries_.contains(id); }

  /// What it holds, and has moved.
  const Stats& stats() const { return stats_; }

  /// What is on the device, in percent of the budget, or without one, of the device's memory.
  double usage() const;

  /// The stats, for printing.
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

  /// Runs `forward` on the inputs, moved to the device. It and its backward pass throw
  /// c10::OutOfMemoryError if they go past the limit.
  Tree run(const std::function<Tree(const Tree& inputs)>& forward, const Tree& inputs);

  /// The model itself.
  const ModelRef& get_model() const { return model_; }

  /// The device that it computes on.
  c10::Device device() const;

  /// The most that may be on the device.
  int64_t limit_bytes() const { return limit_bytes_; }

  /// The bytes that it has copied so far.
  OffloadTraffic traffic() const;

  /// The limit and the traffic, for printing.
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
  /// The memory of one phase.
  struct Phase {
    std::string name;         ///< As it was given to `phase`.
    int64_t peak_bytes = 0;   ///< The most that was live during it.
    int64_t delta_bytes = 0;  ///< What is live at its end, less what was at its start.
  };

  /// The memory between `start` and `stop`.
  struct Result {
    int64_t peak_bytes = 0;      ///< The most that was live.
    int64_t delta_bytes = 0;     ///< What is live at the end, less what was at the start.
    int64_t capacity_bytes = 0;  ///< Of the device, or of the RAM within any container's limit.
    std::vector<Phase> phases;   ///< A name that came again has its highest peak and summed delta.
  };

  /// Measures on `device`, by default the best one present.
  explicit MemoryTracker(std::optional<at::Device> device = std::nullopt);

  /// @cond internal
  ~MemoryTracker();
  /// @endcond

  /// Starts measuring. CPU tensors from before Stoker's first use are counted only if they are
  /// among `earlier`, and then until a phase begins without them.
  void start(std::span<const at::Tensor> earlier = {});

  /// Ends any phase, and begins one. An empty name begins none.
  void phase(std::string name);

  /// Stops measuring, and returns the result.
  Result stop();

  /// The name of the present phase. Empty between phases.
  const std::string& present_phase() const { return present_.name; }

  /// Whether it is between `start` and `stop`.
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
