#include "stoker/trainer/best_weights.h"

#include <algorithm>
#include <cstring>

#include "stoker/checkpoint/weights.h"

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
std::optional<State> saved_best(const Path& directory, const std::optional<Best>& best) {
  const State parts = checkpoint::read(directory, {"trainer", BestWeights::kPart});
  Progress then;
  then.load_state_dict(parts["trainer"]);
  if (best && (!then.best || then.best->place != best->place)) return std::nullopt;
  const State* own = parts.find(BestWeights::kPart);
  return own && !own->is_none() ? *own : checkpoint::averaged_weights(directory);
}

}  // namespace

Stateful BestWeights::model() const {
  return accelerator_->with_shards(checkpoint::weights_of(accelerator_->model_ref()));
}

void BestWeights::keep() {
  held_ = {};
  const auto on_disk = accelerator_->copies_within_budget();
  evaluated_->with_all([&] { held_ = model().save().snapshot(); });
}

State BestWeights::unless_current() const {
  bool is_current = false;
  if (!evaluated_->is_final()) {
    const allocator::UnmapGuard in_case_of_offload;
    evaluated_->with_all([&] { is_current = are_identical(held_, model().save()); });
  }
  return accelerator_->barrier("saving the best weights", is_current ? 0 : 1) > 0 ? held_ : State();
}

void BestWeights::install(const std::optional<Best>& best, const TrainerConfig& config) const {
  const auto take = [&](const State& weights, const std::string& source) {
    evaluated_->stop_training();
    checkpoint::install_weights(model(), weights, source);
    evaluated_->set_final(true);
  };
  if (!held_.is_none()) return take(held_, "the best");
  if (const auto found =
          config.run_dir ? checkpoint::Series(*config.run_dir).best() : std::nullopt) {
    const std::optional<State> weights = saved_best(*found, best);
    TORCH_CHECK_VALUE(weights, "the best weights were not saved, or were removed; ",
                      io::quoted(*found), " has earlier ones, which load_weights() can take");
    return take(*weights, io::quoted(*found));
  }
  TORCH_CHECK_VALUE(config.checkpoint_path && exists(Path(*config.checkpoint_path)),
                    "there are no best weights: ",
                    best ? "they were not saved" : "no finite value has been monitored yet");
  take(read_weights(*config.checkpoint_path), io::quoted(*config.checkpoint_path));
}

}  // namespace stoker::trainer
