#pragma once

// State dictionaries.

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "stoker/core/options.h"

namespace stoker {

/// Tensors by name, in a fixed order: a model's parameters, or a state dictionary.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// What a stateful object saves: tensors and plain values, nested in lists and dicts.
///
///     State state = State::Dict{{"calls", 12}, {"mean", mean}};
///     int64_t calls = state["calls"].integer();
///
/// Copies share their tensors.
class State {
 public:
  using List = std::vector<State>;
  using Dict = std::vector<std::pair<std::string, State>>;  ///< Keeps its order.
  using Value =
      std::variant<std::monostate, bool, int64_t, double, std::string, at::Tensor, List, Dict>;

  static constexpr int kMaxDepth = 48;

  State() = default;
  template <class Kind>
    requires(!std::is_same_v<Kind, State> && std::is_convertible_v<Kind, Value>)
  State(Kind value) : value_(std::move(value)) {}

  static State of(const NamedTensors& tensors);
  static State of(const OptionValues& options);
  static State of(const std::vector<double>& numbers);

  const Value& value() const { return value_; }
  bool is_none() const { return as<std::monostate>() != nullptr; }

  /// The value, if it is a `Kind`. Else null.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&value_);
  }

  /// These throw c10::ValueError if the value is of another kind. A number may be a tensor of one
  /// element, and a count is an integer that is not negative.
  bool flag() const;
  int64_t integer() const;
  int64_t count() const;
  double number() const;
  const std::string& text() const;
  const at::Tensor& tensor() const;
  const List& list() const;
  const Dict& dict() const;
  std::vector<double> numbers() const;
  OptionValue option() const;

  /// A dict's entry. The first two give null if there is none, and the third throws.
  const State* find(std::string_view key) const;
  State* find(std::string_view key);
  const State& operator[](std::string_view key) const;

  /// Replaces or adds a dict's entry.
  void set(std::string_view key, State entry);

  /// The tensors of a dict, and of the dicts within it under dotted names.
  NamedTensors named_tensors() const;

  /// The same, with copies of its tensors in the CPU's memory. Tied tensors stay tied.
  State snapshot() const;

  /// For messages: "a list of 4".
  std::string describe() const;

 private:
  template <class Kind>
  const Kind& expect(const char* kind) const;

  Value value_;
};

/// How to save and restore one object.
struct Stateful {
  template <class Object>
  static Stateful of(Object& object) {
    return {[&object] { return State(object.state_dict()); },
            [&object](const State& state) { object.load_state_dict(state); }};
  }

  std::function<State()> save;  ///< May return live tensors.
  std::function<void(const State&)> load;
};

}  // namespace stoker
