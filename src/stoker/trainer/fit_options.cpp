#include "stoker/trainer/fit_options.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <sstream>

#include "stoker/core/text.h"

namespace stoker::trainer {
namespace {

/// "val_Top5Acc" has "val", "top" and "acc". "f1" and "r2" keep their digits.
std::vector<std::string> words_in(const std::string& name) {
  std::string spaced;
  for (unsigned char previous = ' '; const unsigned char letter : name) {
    if (std::isupper(letter) && std::isalnum(previous) && !std::isupper(previous)) spaced += ' ';
    spaced += std::isalnum(letter) ? static_cast<char>(std::tolower(letter)) : ' ';
    previous = letter;
  }
  std::vector<std::string> words;
  std::istringstream stream(spaced);
  for (std::string word; stream >> word;) {
    const size_t letters = word.find_last_not_of("0123456789") + 1;
    words.push_back(letters > 1 ? word.substr(0, letters) : word);
  }
  return words;
}

std::optional<std::string> direction_in(const std::string& name) {
  std::vector<std::string> words = words_in(name);
  words.push_back(lower_case(name.substr(name.rfind('_') + 1)));  // As "mAP" and "IoU" are.
  const auto has = [&](std::initializer_list<std::string_view> wanted) {
    return std::ranges::find_first_of(words, wanted) != words.end();
  };
  if (has({"neg", "negative", "minus", "inv", "inverse", "std", "var", "gap"})) return std::nullopt;
  if (has({"loss", "error", "err"})) return "min";  // A Dice loss too.
  const bool falls = has({"perplexity", "ppl", "nll", "mse", "rmse", "mae", "mape", "wer", "cer",
                          "bpc", "bpb", "fid", "lpips", "brier", "ece"});
  const bool rises =
      has({"accuracy", "acc",  "f1",   "auc",   "auroc",   "auprc", "ap",     "map",    "precision",
           "recall",   "iou",  "miou", "dice",  "jaccard", "bleu",  "rouge",  "rougel", "r2",
           "psnr",     "ssim", "mcc",  "kappa", "ndcg",    "mrr",   "reward", "score"});
  if (falls == rises) return std::nullopt;
  return falls ? "min" : "max";
}

bool is_near_loss(const std::string& name) {
  return name.starts_with("val_lo") && name.size() < 10;
}

/// "min" or "max": the config's `mode`, or else the way in which a metric of that name improves.
std::string direction_of(const TrainerConfig& config, const SchedulerRef& scheduler) {
  const std::optional<std::string> mode = config.mode ? config.mode : direction_in(config.monitor);
  TORCH_CHECK_VALUE(mode, "the name in monitor='", config.monitor,
                    "' does not tell which way is better; set mode='min' or mode='max'",
                    is_near_loss(config.monitor) ? ", or did you mean 'val_loss'?" : "");
  const std::string schedulers = scheduler ? scheduler->mode().value_or(*mode) : *mode;
  TORCH_CHECK_VALUE(schedulers == *mode, scheduler->name(), " has mode='", schedulers,
                    "', but it follows '", config.monitor, "', for which the mode is '", *mode,
                    "'; build it with mode='", *mode, "'");
  return *mode;
}

}  // namespace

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
