#pragma once

#include "stoker/distributed/buckets.h"
#include "stoker/distributed/buffers.h"
#include "stoker/distributed/mesh_mode.h"
#include "stoker/distributed/rank_rng.h"
#include "stoker/memory/train_state.h"

namespace stoker::distributed {

/// One rank's side of a run on many: what an Accelerator does differently there.
class Parallel {
 public:
  struct Options {
    Mesh mesh;
    std::vector<PartitionRule> rules;
    Timeout timeout;
    bool is_frugal;        ///< Under a memory budget.
    std::string settings;  ///< What must be the same on every rank, a line for each thing.
  };

  /// Gives every rank rank 0's weights, and splits them. What it refuses, it refuses on every rank,
  /// and before it has changed anything.
  Parallel(memory::TrainState subject, const Options& options);

  Coordinator& coordinator() { return coordinator_; }
  RankRng& rng() { return rng_; }
  const DeviceMesh& device_mesh() const { return device_mesh_; }
  const Placement& placement() const { return placement_; }

  /// What this rank does when any rank's window is full. It must call `sum_window`.
  std::function<void()> on_update;

  /// A pass lasts as long as the result does. So does a pause in it.
  std::shared_ptr<void> enter_forward();
  std::shared_ptr<void> pause() { return mode_ ? mode_->pause() : nullptr; }

  /// While the result lives, gradients are summed as they come. It is for a window's last backward
  /// pass, when no code of the user's can edit them before the update.
  ///
  /// Not on CUDA: a sum that one rank starts alone can block its host in NCCL, while another that
  /// has no batch or no such gradient waits to meet that host.
  std::shared_ptr<void> sum_early(std::span<const at::Tensor> parameters) {
    return subject_.device.is_cuda() ? nullptr : buckets_.watch_backward(parameters);
  }

  void backward(c10::function_ref<void()> run);

  /// Whether other ranks need this one's backward pass even if its batch counts for nothing.
  bool needs_every_backward() const { return device_mesh_.mesh().size({Axis::ep, Axis::sp}) > 1; }

  /// The first time, checks that ranks which share a batch have the same, and pairs layers.
  void check_first(const Tree& batch, c10::function_ref<at::Tensor()> loss_of_batch,
                   double tolerance);

  /// The count whose gradient has weight 1, on every rank and for the whole run.
  double unit(double count);

  void request_update() { coordinator_.request({Negotiator::Kind::update}, "an update"); }

  /// Sums the windows' gradients and shares the buffers. Returns what turns the sums into the mean,
  /// or 0 if no rank has a sample.
  double sum_window(std::span<const at::Tensor> parameters, double count, bool has_batches);
  void drop_window();

  /// Of the whole model's gradients, on every rank.
  double norm(std::span<const at::Tensor> with_gradients);

  /// The rows of the ranks that have different samples. One that is idle gives none.
  Tree gather_rows(const Tree& tree);

  /// A copy of a state dict on the CPU, with its shards joined.
  State whole(const State& weights);

  State state_dict() const { return unit_ ? State(*unit_) : State(); }
  void load_state_dict(const State& state);

  std::string describe() const;

 private:
  void serve(Negotiator::Item item, double value);
  void copy_from_first_rank();
  void split_state();

  memory::TrainState subject_;
  Coordinator coordinator_;
  DeviceMesh device_mesh_;
  Placement placement_;
  Buckets buckets_;
  Buffers buffers_{coordinator_, device_mesh_, subject_.device};
  RankRng rng_;
  std::optional<MeshMode> mode_;
  std::optional<double> unit_;
  std::optional<std::string> pairing_;
  bool has_checked_ = false;
  int64_t drops_ = 0;  ///< Of sums that held other ranks' gradients, since the last update.
  State own_rows_;
  std::vector<State> all_rows_;
};

}  // namespace stoker::distributed
