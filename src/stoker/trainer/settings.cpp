#include "stoker/trainer/settings.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "stoker/core/state_index.h"
#include "stoker/trainer/base_model.h"

namespace stoker::trainer {
namespace {

std::optional<double> number_in(const State& state) {
  const auto* tensor = state.as<at::Tensor>();
  const bool is_number =
      state.as<int64_t>() || state.as<double>() || (tensor && tensor->numel() == 1);
  return is_number ? std::optional(state.number()) : std::nullopt;
}

bool same(const State& a, const State& b) {
  const std::optional<double> x = number_in(a);
  const std::optional<double> y = number_in(b);
  if (x && y) return *x == *y || (std::isnan(*x) && std::isnan(*y));
  if (a.value().index() != b.value().index()) return false;
  if (a.as<State::List>()) return std::ranges::equal(a.list(), b.list(), &same);
  if (a.as<State::Dict>()) {
    return std::ranges::equal(a.dict(), b.dict(), [](const auto& left, const auto& right) {
      return left.first == right.first && same(left.second, right.second);
    });
  }
  return a.describe() == b.describe();
}

/// `value` times `now / then`, where that makes sense.
std::optional<double> scaled(const State& value, const State& then, const State& now) {
  const std::optional<double> moved = number_in(value);
  const double factor = number_in(now).value_or(NAN) / number_in(then).value_or(NAN);
  return moved && std::isfinite(factor) ? std::optional(*moved * factor) : std::nullopt;
}

class Merger {
 public:
  /// `saved` is what training made of `then`.
  void merge(const std::string& name, State& saved, const State& then, const State& now) {
    if (same(then, now)) return;
    if (saved.as<State::Dict>() && then.as<State::Dict>() && now.as<State::Dict>()) {
      return merge_dicts(name, saved, then, now);
    }
    const auto size = [](const State& state) {
      return state.as<State::List>() ? std::ssize(state.list()) : -1;
    };
    // Training may have added parameter groups.
    if (size(then) >= 0 && size(saved) >= size(then) && size(then) == size(now)) {
      State::List entries = saved.list();
      for (size_t i = 0; i < then.list().size(); ++i)
        merge(name, entries[i], then.list()[i], now.list()[i]);
      saved = std::move(entries);
      return;
    }
    if (same(saved, then)) {
      note(name, then, now);
      saved = now;
    } else if (const std::optional<double> value = scaled(saved, then, now);
               value && !saved.as<int64_t>()) {
      note(name, then, now);
      saved = *value;
    }
  }

  /// For a dict with a flag for each of a model's many parameters or modules.
  void merge_flags(const std::string& name, State& saved, const State& then, const State& now) {
    const StateIndex before(then);
    std::unordered_map<std::string, bool> changed;
    for (const auto& [key, flag] : now.dict()) {
      const State* earlier = before.find(key);
      if (earlier && earlier->flag() != flag.flag()) changed[key] = flag.flag();
    }
    if (changed.empty()) return;
    State::Dict flags = saved.dict();
    for (auto& [key, flag] : flags) {
      if (const auto found = changed.find(key); found != changed.end()) flag = found->second;
    }
    saved = std::move(flags);
    descriptions.push_back(c10::str(changed.size(), " changes to ", name));
  }

  std::vector<std::string> descriptions;

 private:
  void merge_dicts(const std::string& name, State& saved, const State& then, const State& now) {
    // Under a schedule, a group's first learning rate is a point of the warm-up, and perhaps 0.
    const bool is_scheduled = saved.find("lr") && then.find("initial_lr") && now.find("initial_lr");
    if (is_scheduled) {
      const std::optional<double> learning_rate =
          scaled(saved["lr"], then["initial_lr"], now["initial_lr"]);
      if (learning_rate) saved.set("lr", *learning_rate);
    }
    for (const auto& [key, given] : now.dict()) {
      if (!saved.find(key) || !then.find(key) || (is_scheduled && key == "lr")) continue;
      merge(key.starts_with('!') ? name : key, *saved.find(key), then[key], given);
    }
  }

  void note(const std::string& name, const State& then, const State& now) {
    const std::string text = name + " " + then.describe() + " -> " + now.describe();
    if (!name.starts_with('_') && std::ranges::count(descriptions, text) == 0)
      descriptions.push_back(text);
  }
};

}  // namespace

State settings_of(engine::Engine& engine) {
  State::List groups;
  const State optimizer = engine.context.optimizer->state_dict();
  for (const State& group : optimizer["param_groups"].list()) {
    State::Dict options = group.dict();
    std::erase_if(options, [](const auto& option) { return option.first == "params"; });
    groups.emplace_back(std::move(options));
  }
  State settings = State::Dict{{"optimizer", State::Dict{{"param_groups", std::move(groups)}}}};
  const Attachments& attachments = engine.context.attachments;
  if (attachments.scheduler) {
    settings.set("scheduler", State::Dict{{"state", attachments.scheduler->state_dict()}});
  }
  if (attachments.ema) settings.set("ema", State::Dict{{"decay", attachments.ema->decay()}});
  State::Dict options;
  for (const char* name : {"dtype", "grad_accum_steps", "max_grad_norm"}) {
    options.emplace_back(
        name, to_text(AcceleratorConfig::options().find(name).get(engine.context.config)));
  }
  settings.set("config", std::move(options));
  for (const checkpoint::Part& part : engine.checkpointer.parts()) {
    if (part.name == "requires_grad" || part.name == "modes")
      settings.set(part.name, part.object.save());
  }
  if (State base = base_of(engine); !base.is_none()) settings.set("base", std::move(base));
  return settings.snapshot();
}

Changes apply_changed_settings(State& parts, const State& given) {
  const State* found = parts.find("settings");
  if (!found) return {};
  const State then = *found;
  Merger merger;
  bool touch_scheduler = false;
  for (const auto& [name, now] : given.dict()) {
    if (!then.find(name)) continue;
    if (name == "config") parts.set(name, then[name]);  // Nothing loads it, but a change is told.
    if (!parts.find(name)) continue;
    // A model in evaluation mode says nothing of how its layers are to train.
    if (name == "modes" && !(then[name][""].flag() && now[""].flag())) continue;
    if (name == "requires_grad" || name == "modes") {
      merger.merge_flags(name, *parts.find(name), then[name], now);
      continue;
    }
    const State before = name == "scheduler" ? parts[name] : State();
    merger.merge(name, *parts.find(name), then[name], now);
    if (name == "scheduler") touch_scheduler = !same(before, parts[name]);
  }
  return {std::move(merger.descriptions), touch_scheduler};
}

}  // namespace stoker::trainer
