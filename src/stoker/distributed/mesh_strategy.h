#pragma once

#include "stoker/distributed/data_parallel.h"
#include "stoker/distributed/rank_rng.h"
#include "stoker/distributed/strategy.h"

namespace stoker::distributed {

/// One rank's side of a run on a device mesh: data, sharded, tensor, sequence and expert
/// parallelism.
class MeshStrategy : public Strategy {
 public:
  struct Options {
    Mesh mesh;
    std::vector<PartitionRule> rules;
    Timeout timeout;
    bool is_frugal;                  ///< Under a memory budget.
    std::optional<bool> shard_data;  ///< Nothing compares the ranks' loaders.
    std::string settings;            ///< What must be the same on every rank, a line for each.
  };

  /// Gives every rank rank 0's weights, and splits them. What it refuses, it refuses on every rank,
  /// and before it has changed anything.
  MeshStrategy(memory::TrainState state, const Options& options);

  int64_t rank() const override { return device_mesh_.rank(); }
  int64_t world_size() const override { return device_mesh_.mesh().ranks(); }
  int64_t data_rank() const override { return device_mesh_.index(data_axes()); }
  int64_t data_ranks() const override { return device_mesh_.mesh().size(data_axes()); }

  double all_reduce_max(const char* name, double value) override {
    return coordinator_.barrier(name, value);
  }
  std::vector<State> all_gather_object(const char* name, const State& mine) override {
    return coordinator_.all_gather_object(name, mine);
  }
  Tree all_gather_rows(const Tree& rows) override;
  checkpoint::RankGroup group(const char* name) override { return coordinator_.ranks(name); }
  checkpoint::RankGroup writer_group() const override { return coordinator_.writers(); }

  void seed_ranks() override { rng_.seed_apart(); }
  std::optional<Tree> next_batch(data::Cursor& cursor,
                                 c10::function_ref<std::optional<Tree>()> read) override {
    return rng_.next(cursor, shard_data_, read);
  }

  /// The first time, checks that ranks which share a batch have the same, and pairs layers.
  void inspect_batch(const Tree& batch, c10::function_ref<at::Tensor()> loss_of_batch,
                     double tolerance) override;
  std::shared_ptr<MeshMode::Scope> enter_forward() override;
  std::shared_ptr<MeshMode::Pause> use_shards() override {
    return mode_ ? mode_->pause() : nullptr;
  }
  std::unique_ptr<dispatch::GradientHooks> overlap_all_reduce(Parameters parameters) override;
  void backward(Work run) override;
  bool needs_every_backward() const override {
    return device_mesh_.mesh().size({Axis::ep, Axis::sp}) > 1;
  }
  std::optional<double> unit_count(double count) override;

  void request_update() override { coordinator_.request({Coordinator::Kind::update}, "an update"); }
  std::optional<double> all_reduce_gradients(const Gradients& own) override;
  void discard_gradients() override;
  Norm global_norm() override;

  const Placement* placement() const override {
    return placement_.splits().empty() ? nullptr : &placement_;
  }
  Stateful with_shards(Stateful object) const override;
  void adapt_checkpoint(checkpoint::Parts& parts) override;
  State full_state_dict() override;
  std::map<std::string, int64_t> bytes_sent() const override { return device_mesh_.bytes_sent(); }
  std::optional<std::string> describe() const override;

 private:
  void serve(Coordinator::Item item, double value);
  void finish_overlapping();
  AllGatherObject all_gather_for(const char* name);

  Coordinator coordinator_;
  DeviceMesh device_mesh_;
  Placement placement_;
  Buckets buckets_;
  Buffers buffers_{coordinator_, device_mesh_, state_.device};
  RankRng rng_;
  std::optional<MeshMode> mode_;
  std::optional<bool> shard_data_;
  std::optional<double> unit_count_;  ///< The same on every rank, and for the whole run.
  std::optional<std::string> pairing_;
  bool has_inspected_ = false;
  bool is_overlapping_ = false;  ///< Whether it has promised all-reduces that it has yet to start.
  int64_t discards_ = 0;  ///< Of shards that held other ranks' gradients, since the last update.
  State own_rows_;
  std::vector<State> all_rows_;
};

}  // namespace stoker::distributed
