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
  /// States in order.
  using List = std::vector<State>;

  /// States by key, in the order given.
  using Dict = std::vector<std::pair<std::string, State>>;

  /// What a State can hold. The first alternative is None.
  using Value =
      std::variant<std::monostate, bool, int64_t, double, std::string, at::Tensor, List, Dict>;

  static constexpr int kMaxDepth = 48;  ///< The deepest nesting that can be saved.

  /// None.
  State() = default;

  /// Holds a bool, a number, text, a tensor, a List or a Dict.
  template <class Kind>
    requires(!std::is_same_v<Kind, State> && std::is_convertible_v<Kind, Value>)
  State(Kind value) : value_(std::move(value)) {}

  /// A dict of tensors.
  static State of(const NamedTensors& tensors);

  /// A dict of options.
  static State of(const OptionValues& options);

  /// A list of numbers.
  static State of(const std::vector<double>& numbers);

  /// What it holds.
  const Value& value() const { return value_; }

  /// Whether it holds nothing.
  bool is_none() const { return as<std::monostate>() != nullptr; }

  /// The value, if it is a `Kind`. Else null.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&value_);
  }

  /// The value as a bool. This and the accessors below throw c10::ValueError if it is of another
  /// kind.
  bool flag() const;

  /// The value as an integer.
  int64_t integer() const;

  /// The value as an integer that is not negative.
  int64_t count() const;

  /// The value as a number. It may be a tensor of one element.
  double number() const;

  /// The value as text.
  const std::string& text() const;

  /// The value as a tensor.
  const at::Tensor& tensor() const;

  /// The value as a list.
  const List& list() const;

  /// The value as a dict.
  const Dict& dict() const;

  /// The value as a list of numbers.
  std::vector<double> numbers() const;

  /// The value as an option's.
  OptionValue option() const;

  /// A dict's entry, or null.
  const State* find(std::string_view key) const;

  /// A dict's entry that may be changed, or null.
  State* find(std::string_view key);

  /// A dict's entry. Throws if there is none.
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
  /// Refers to an object that has `state_dict` and `load_state_dict`.
  template <class Object>
  static Stateful of(Object& object) {
    return {[&object] { return State(object.state_dict()); },
            [&object](const State& state) { object.load_state_dict(state); }};
  }

  std::function<State()> save;             ///< Returns the state, whose tensors may be live.
  std::function<void(const State&)> load;  ///< Restores such a state.
};

}  // namespace stoker
