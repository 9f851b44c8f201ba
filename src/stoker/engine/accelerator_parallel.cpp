// How an Accelerator works as one rank of many.

#include "stoker/distributed/parallel.h"
#include "stoker/distributed/saved.h"
#include "stoker/engine/accelerator.h"
#include "stoker/engine/pass_settings.h"
#include "stoker/engine/window.h"

namespace stoker {
namespace {

/// Those that change what the ranks compute together.
std::string shared_settings(const AcceleratorConfig& config, const Precision& precision,
                            bool has_scheduler) {
  std::string text = c10::str("the precision ", precision.description, '\n',
                              has_scheduler ? "a scheduler\n" : "no scheduler\n");
  for (const char* name : {"grad_accum_steps", "max_grad_norm", "partition_rules", "shard_data"}) {
    text += c10::str(name, '=', to_text(config.options().find(name).get(config)), '\n');
  }
  return text +
         (config.memory_budget == OptionValue() ? "no memory_budget\n" : "a memory_budget\n");
}

}  // namespace

void Accelerator::join_ranks() {
  distributed::check_is_whole(*model_);
  const distributed::Mesh mesh = config_.mesh_of_job();
  if (mesh.ranks() == 1) return;
  const std::chrono::duration<double> timeout(config_.distributed_timeout);
  parallel_ = std::make_shared<distributed::Parallel>(
      subject(),
      distributed::Parallel::Options{
          mesh, config_.rules(), std::chrono::ceil<distributed::Timeout>(timeout),
          /*is_frugal=*/config_.memory_budget != OptionValue(),
          shared_settings(config_, precision_, static_cast<bool>(attachments_.scheduler))});
  config_.verbose = config_.verbose && is_main_process();
}

distributed::Parallel* Accelerator::parallel() {
  // Set at each use, since an Accelerator may be moved.
  if (parallel_) parallel_->on_update = [this] { close_window(); };
  return parallel_.get();
}

int64_t Accelerator::rank() const { return parallel_ ? parallel_->device_mesh().rank() : 0; }
int64_t Accelerator::world_size() const {
  return parallel_ ? parallel_->device_mesh().mesh().ranks() : 1;
}

int64_t Accelerator::data_rank() const {
  return parallel_ ? parallel_->device_mesh().index(distributed::data_axes()) : 0;
}

int64_t Accelerator::data_ranks() const {
  return parallel_ ? parallel_->device_mesh().mesh().size(distributed::data_axes()) : 1;
}

std::map<std::string, int64_t> Accelerator::bytes_sent() const {
  return parallel_ ? parallel_->device_mesh().bytes_sent() : std::map<std::string, int64_t>();
}

Tree Accelerator::gather_for_metrics(const Tree& tree) {
  const Tree rows = tree.map([](const at::Tensor& tensor) {
    return tensor.dim() == 0 ? tensor.detach().unsqueeze(0) : tensor.detach();
  });
  return parallel_ ? parallel()->gather_rows(rows) : rows;
}

State Accelerator::full_state_dict() {
  if (!parallel_) return model_->state_dict().snapshot();
  const std::shared_ptr<void> with_shards = parallel_->pause();
  return parallel()->whole(model_->state_dict());
}

double Accelerator::barrier(const char* name, double value) {
  return parallel_ ? parallel()->coordinator().barrier(name, value) : value;
}

std::vector<State> Accelerator::all_gather_object(const char* name, const State& mine) {
  return parallel_ ? parallel()->coordinator().all_gather_object(name, mine) : std::vector{mine};
}

checkpoint::RankGroup Accelerator::ranks(const char* name) {
  return parallel_ ? parallel()->coordinator().ranks(name) : checkpoint::RankGroup();
}

checkpoint::RankGroup Accelerator::writers() const {
  return parallel_ ? parallel_->coordinator().writers() : checkpoint::RankGroup();
}

void Accelerator::part_streams() {
  if (parallel_) parallel_->rng().seed_apart();
}

void Accelerator::sit_out() {
  {
    const Window::InPlace in_place(*window_);
    note_window_start();
    count_in(0);
  }
  update_if_full();
}

Stateful Accelerator::with_shards(Stateful object) const {
  return parallel_ ? distributed::with_shards(std::move(object), parallel_->placement()) : object;
}

void Accelerator::adapt_to_ranks(checkpoint::Parts& parts) {
  distributed::Parallel& ranks = *parallel();
  TORCH_CHECK(!distributed::MeshMode::current(),
              "a model that is split over ranks cannot be saved or loaded within its scope");
  for (checkpoint::Part& part : parts) {
    if (part.name == "model" || part.name == "optimizer" || part.name == "ema") {
      part.object = with_shards(part.object);
    } else if (part.name == "random") {
      part.object = ranks.rng().saved(part.object);
    } else if (part.name == "data") {
      const Stateful own{[this] {
                           cursor_.finish_round();
                           return cursor_.state_dict();
                         },
                         part.object.load};
      part.object = distributed::of_each_rank(
          own, ranks.device_mesh().mesh(), rank(),
          [this](const State& mine) { return all_gather_object("saving or loading", mine); },
          [] {});
    }
  }
  parts.push_back({"unit_count", Stateful::of(ranks), checkpoint::Part::IfAbsent::ignore});
}

void Accelerator::check_windows_are_closed() {
  if (!parallel_) return;
  TORCH_CHECK_VALUE(barrier("save()", has_open_window() ? 1 : 0) == 0,
                    "several ranks cannot save within an accumulation window; save just after an "
                    "update, or call flush() first");
}

}  // namespace stoker
