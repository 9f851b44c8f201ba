#pragma once

#include "stoker/trainer/trainer.h"

namespace stoker {

/// Keeps a run's best state in a directory. Whenever the monitored value improves, it saves a whole
/// checkpoint as "state" and the weights as "model.ckpt" or "model.safetensors".
class StateManager final : public AddOn {
 public:
  /// The format is "ckpt", which `torch.load` opens, or "safetensor".
  explicit StateManager(const Path& save_path, const std::string& save_format = "ckpt");

  void on_best(Trainer& trainer) override;

  void save_state(Trainer& trainer) const { trainer.save(directory_ / "state"); }
  void load_state(Trainer& trainer) const { trainer.load(directory_ / "state"); }

  /// Gives the bytes of a .ckpt file, for a host whose objects have a state dict of their own.
  using Encode = std::function<std::string()>;

  /// These return the file's path.
  Path save_model(Trainer& trainer, const std::string& name = "model") const;
  Path save_optimizer(Trainer& trainer, const Encode& encode = {}) const;
  Path save_scheduler(Trainer& trainer, const Encode& encode = {}) const;

  /// A name without a format's ending gets this one's.
  Path path_for(const std::string& name) const;

 private:
  Path directory_;
  std::string ending_;
};

}  // namespace stoker
