#include "stoker/trainer/best_tracker.h"

#include <algorithm>
#include <cstring>

#include "stoker/checkpoint/series.h"
#include "stoker/checkpoint/weights.h"
#include "stoker/io/state_file.h"

namespace stoker::trainer {
namespace {

/// False for any that are not plain.
bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  const at::Tensor first = a.detach().cpu();
  const at::Tensor second = b.detach().cpu();
  return is_plain_cpu(first) && is_plain_cpu(second) &&
         (first.numel() == 0 ||
          std::memcmp(first.contiguous().const_data_ptr(), second.contiguous().const_data_ptr(),
                      first.nbytes()) == 0);
}

bool are_identical(const State& a, const State& b) {
  if (a.value().index() != b.value().index()) return false;
  if (a.as<at::Tensor>()) return have_same_bits(a.tensor(), b.tensor());
  if (a.as<State::List>()) return std::ranges::equal(a.list(), b.list(), &are_identical);
  if (!a.as<State::Dict>()) return a.option() == b.option();
  return std::ranges::equal(a.dict(), b.dict(), [](const auto& left, const auto& right) {
    return left.first == right.first && are_identical(left.second, right.second);
  });
}

/// Nothing if the run's best checkpoint is of an earlier best, as it is when a save has failed.
std::optional<State> saved_best(const Path& directory, const std::optional<Best>& best,
                                const checkpoint::FrozenWeights& frozen) {
  const State parts = checkpoint::read(directory, {"trainer", BestTracker::kPart}, frozen);
  Progress then;
  then.load_state_dict(parts["trainer"]);
  if (best && (!then.best || then.best->place != best->place)) return std::nullopt;
  const State* own = parts.find(BestTracker::kPart);
  return own && !own->is_none() ? *own : checkpoint::averaged_weights(directory, frozen);
}

}  // namespace

Stateful BestTracker::model() const {
  return engine_.strategy->with_shards(checkpoint::weights_of(engine_.context.model));
}

void BestTracker::copy_weights() {
  copy_ = {};
  const auto on_disk = engine_.checkpointer.spill_copies();
  weights_.with_all([&] { copy_ = model().save().snapshot(); });
}

void BestTracker::set_goal(const std::string& goal) {
  if (std::exchange(progress_.goal, goal) == goal) return;
  progress_.best.reset();
  progress_.checks_since_best = 0;
  copy_ = {};
}

void BestTracker::set_best(double value, int64_t epoch, const std::optional<std::string>& file) {
  progress_.best = Best{value, epoch, progress_.place};
  progress_.checks_since_best = 0;
  const profile::Lap lap = engine_.context.time(profile::Phase::save);
  writes_.wait();  // So that copies do not pile up behind a slow disk.
  writes_.set_has_best(false);
  copy_weights();
  if (!file) return;
  const auto on_disk = engine_.checkpointer.spill_copies();
  const State whole = engine_.strategy->world_size() == 1 ? copy_ : weights_.full_state_dict();
  if (!engine_.strategy->is_main_process()) return;
  const auto write = [whole, path = *file] { io::write_state_file(path, whole); };
  writes_.add({"the best weights", engine::Checkpointer::write_async(write)});
}

void BestTracker::release_if_saved() {
  if (writes_.has_best() && progress_.best && progress_.best->place != progress_.place) copy_ = {};
}

/// It takes the place of any other checkpoint of this moment, and of one that failed.
bool BestTracker::is_to_be_saved() {
  if (!progress_.best || copy_.is_none()) return false;
  if (progress_.best->place == progress_.place) return true;
  writes_.wait();
  return config_.run_dir && !writes_.has_best();
}

State BestTracker::part() {
  if (!is_to_be_saved()) return {};
  bool is_current = false;
  if (!weights_.is_final()) {
    const allocator::UnmapGuard in_case_of_offload;
    weights_.with_all([&] { is_current = are_identical(copy_, model().save()); });
  }
  const double differs =
      engine_.strategy->all_reduce_max("saving the best weights", is_current ? 0 : 1);
  return differs > 0 ? copy_ : State();
}

void BestTracker::after_loading(const State& saved) {
  writes_.wait();
  writes_.set_has_best(false);
  const State* own = saved.find(kPart);
  copy_ = own ? *own : State();
  if (copy_.is_none() && progress_.best && progress_.best->place == progress_.place) copy_weights();
}

void BestTracker::install() {
  checkpoint::writer().wait();
  const auto on_disk = engine_.checkpointer.spill_reads();
  engine_.strategy->barrier("load_best()");
  const auto take = [&](const State& weights, const std::string& source) {
    weights_.stop_training();
    checkpoint::install_weights(model(), weights, source);
    weights_.set_final(true);
  };
  if (!copy_.is_none()) return take(copy_, "the best");
  if (const auto found =
          config_.run_dir ? checkpoint::Series(*config_.run_dir).best() : std::nullopt) {
    const std::optional<State> weights =
        saved_best(*found, progress_.best, engine_.checkpointer.frozen_weights());
    TORCH_CHECK_VALUE(weights, "the best weights were not saved, or were removed; ",
                      io::quoted(*found), " has earlier ones, which load_weights() can take");
    return take(*weights, io::quoted(*found));
  }
  TORCH_CHECK_VALUE(
      config_.checkpoint_path && exists(Path(*config_.checkpoint_path)),
      "there are no best weights: ",
      progress_.best ? "they were not saved" : "no finite value has been monitored yet");
  take(read_weights(*config_.checkpoint_path), io::quoted(*config_.checkpoint_path));
}

}  // namespace stoker::trainer
