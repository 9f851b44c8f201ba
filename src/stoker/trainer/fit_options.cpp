#include "stoker/trainer/fit_options.h"

#include "stoker/trainer/direction.h"

namespace stoker::trainer {

FitOptions FitOptions::of(const TrainerConfig& config, std::optional<int64_t> epochs,
                          const Task& task, const SchedulerRef& scheduler) {
  TrainerConfig::options().validate(config);
  TORCH_CHECK_VALUE(task.train_loader, "the Trainer has no train_loader; pass one, or call run()");
  const std::string monitor =
      config.monitor == "val_loss" && !task.val_loader ? "train_loss" : config.monitor;
  TORCH_CHECK_VALUE(task.val_loader || !monitor.starts_with("val_"), "monitor='", monitor,
                    "' needs validation; pass a val_loader");
  TORCH_CHECK_VALUE(monitor.starts_with("val_") || monitor.starts_with("train_"), "monitor='",
                    monitor, "' must begin with 'val_' or 'train_'; did you mean 'val_", monitor,
                    "'?");
  FitOptions options{config, epochs, std::nullopt, monitor, direction_of(config, scheduler)};
  if (config.run_dir) options.run_dir = absolute(Path(*config.run_dir));
  if (config.checkpoint_path)
    options.config.checkpoint_path = absolute(Path(*config.checkpoint_path));
  return options;
}

}  // namespace stoker::trainer
