#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Type.h>

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "stoker/optim/param_state.h"
#include "stoker/optimizers.h"

namespace stoker {
namespace optim {

/// Why an optimizer must run its own step.
struct NotAdopted {
  std::string reason;
};

}  // namespace optim

/// The user's optimizer as the engine sees it. The user's object stays the only owner of settings
/// and state: they are read from it for every update and written back to it.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual std::string name() const = 0;

  /// Whether it is one of Stoker's, whose own step is the fused update too.
  virtual bool is_stokers() const { return false; }

  /// Whether the size of its step is known not to depend on that of the gradient.
  virtual bool normalises_step() const = 0;

  /// Every group's parameters, in order.
  virtual std::vector<at::Tensor> parameters() const = 0;

  /// How many parameters each group has.
  virtual std::vector<int64_t> group_sizes() const = 0;

  /// The group gets the optimizer's default options.
  virtual void add_group(const std::vector<at::Tensor>& parameters) = 0;
  virtual void remove_last_group() = 0;

  /// The state of each parameter that has a gradient.
  virtual std::variant<std::vector<optim::ParamState>, optim::NotAdopted> param_states() const = 0;

  /// Stores the states after an update, leaving what the optimizer's own step would have left.
  virtual void store(std::span<const optim::ParamState> params) = 0;

  /// One for each group.
  virtual std::vector<double> learning_rates() const = 0;
  virtual void set_learning_rates(const std::vector<double>& lrs) = 0;

  /// A dict of "kind"; "param_groups", each with its options and its number of "params"; and
  /// "state", with a dict or None for each parameter. An optimizer whose state has another shape
  /// keeps it all under "opaque". The state to load has this optimizer's kind and numbers.
  virtual State state_dict() const = 0;
  virtual void load_state_dict(const State& state) = 0;

  /// The optimizer's own step.
  virtual void step() = 0;

  /// Whether it holds gradients beside `grad`, as one with per-sample gradients does. It then gets
  /// every backward pass, an empty batch's too, and `zero_grad` after every window.
  virtual bool holds_gradients() const { return false; }
  virtual void zero_grad() {}

  /// Whether it trains at other weights than it evaluates at, as a schedule-free one does.
  virtual bool has_modes() const { return false; }
  virtual void switch_mode(bool /*training*/) {}
};

namespace optim {

/// "torch::optim::AdamW" and "stoker::OptimizerOf<stoker::options::AdamW>" are both "AdamW".
template <class Object>
std::string class_name(const Object& object) {
  const std::string qualified = c10::demangle(typeid(object).name());
  const std::string last = qualified.substr(qualified.rfind(':') + 1);
  return last.substr(0, last.find('>'));
}

/// Whether a class's name is of the Adam family, RMSProp, Adafactor, Lion or Muon.
bool names_normalising_rule(std::string_view name);

/// Those of its state dictionary.
std::vector<at::Tensor> state_tensors(const Optimizer& optimizer);

}  // namespace optim

}  // namespace stoker
