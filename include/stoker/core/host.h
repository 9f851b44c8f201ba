#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

namespace at {
class Tensor;
}

namespace stoker {

class State;

/// The language runtime that drives Stoker: its output, interrupts and random generators. The
/// defaults are those of a C++ program, which need never name a Host.
class Host {
 public:
  virtual ~Host() = default;

  /// @cond internal
  /// Throws if the user has asked to stop.
  virtual void check_interrupt() {}

  /// Runs `work` to its end. A request to stop that arrives meanwhile is thrown afterwards.
  virtual void without_interrupts(c10::function_ref<void()> work) { work(); }

  /// Runs `work`, which may call into the host, so that what it throws can be caught and dropped.
  /// Any failure for want of memory arrives as c10::OutOfMemoryError.
  virtual void attempt(c10::function_ref<void()> work) { work(); }

  /// Runs a backward pass as the language's own programs do.
  virtual void backward(const at::Tensor& loss, const at::Tensor& gradient, bool retain_graph);

  /// Whether the error is a request to stop, which must never be dropped.
  virtual bool is_interrupt(const std::exception& /*error*/) { return false; }

  /// Writes to standard output, at once.
  virtual void write(const std::string& text);
  void print(const std::string& line) { write(line + '\n'); }

  /// The width of standard output, or 0 if it is not a terminal that can redraw a line.
  virtual int terminal_columns();

  /// The random generators that the language has beside torch's. None is a valid state.
  virtual State random_state();
  virtual void set_random_state(const State& /*state*/) {}
  virtual void reseed(uint64_t /*seed*/) {}

  /// Returns what puts those generators back as they are now. It is far quicker than their state.
  virtual std::function<void()> keep_random_state() {
    return [] {};
  }
  /// @endcond
};

}  // namespace stoker
