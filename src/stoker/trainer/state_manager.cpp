#include "stoker/core/text.h"
#include "stoker/io/state_file.h"
#include "stoker/trainer/run.h"

namespace stoker {
namespace {

std::string_view ending_for(const std::string& format) {
  const std::string plain = plain_name(format);
  if (plain == "ckpt") return ".ckpt";
  if (plain == "safetensor" || plain == "safetensors") return ".safetensors";
  refuse_name("save_format", format, std::to_array<std::string_view>({"ckpt", "safetensor"}));
}

Path write_part(Trainer& trainer, const std::string& name, const Path& path,
                const StateManager::Encode& encode = {}) {
  engine::Engine& engine = trainer.accelerator().engine();
  const checkpoint::Parts parts = engine.checkpointer.parts();
  const auto part = std::ranges::find(parts, name, &checkpoint::Part::name);
  TORCH_CHECK_VALUE(part != parts.end(), "the Trainer has no ", name, " to save; hand one in");
  trainer.internals().writes.wait();
  const auto on_disk = engine.checkpointer.spill_copies();
  const State state = name == "model" ? engine.strategy->full_state_dict() : part->object.save();
  TORCH_CHECK_VALUE(!checkpoint::WithoutShards(state, /*looks=*/true).has_shards, "the ", name,
                    " is split over ranks, and does not go in one file; use save_state()");
  engine.strategy->group("saving a file").together([&] {
    if (!engine.strategy->is_main_process()) return;
    encode&& path.extension() == ".ckpt" ? io::write_atomically(path, encode())
                                         : io::write_state_file(path, state);
  });
  return path;
}

}  // namespace

StateManager::StateManager(const Path& save_path, const std::string& save_format)
    : directory_(absolute(save_path)), ending_(ending_for(save_format)) {
  io::make_directories(directory_);
}

Path StateManager::path_for(const std::string& name) const {
  const std::string ending = lower_case(Path(name).extension().string());
  const bool has_ending = ending == ".pt" || ending == ".ckpt" || ending.starts_with(".safetensor");
  return directory_ / (has_ending ? name : name + ending_);
}

void StateManager::on_best(Trainer& trainer) {
  trainer::Run& run = trainer.internals();
  run.writes.wait();
  const auto on_disk = run.engine.checkpointer.spill_copies();
  const auto write =
      [directory = directory_ / "state", model = path_for("model"),
       weights = run.evaluator.weights().full_state_dict()](const checkpoint::Snapshot& snapshot) {
        snapshot.write_locked(directory);
        if (snapshot.ranks().leads()) io::write_state_file(model, weights);
      };
  run.writes.add({"the best state",
                  run.engine.checkpointer.save_async(run.state.parts(), /*is_best=*/true, write)});
}

Path StateManager::save_model(Trainer& trainer, const std::string& name) const {
  return write_part(trainer, "model", path_for(name));
}

Path StateManager::save_optimizer(Trainer& trainer, const Encode& encode) const {
  return write_part(trainer, "optimizer", path_for("optimizer"), encode);
}

Path StateManager::save_scheduler(Trainer& trainer, const Encode& encode) const {
  return write_part(trainer, "scheduler", path_for("scheduler"), encode);
}

}  // namespace stoker
