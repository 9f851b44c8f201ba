#pragma once

#include <c10/util/FunctionRef.h>

#include <iostream>
#include <string>

namespace stoker {

/// The language runtime that drives the engine. The defaults are those of a C++ program.
class Host {
 public:
  virtual ~Host() = default;

  /// Throws if the user has asked to stop.
  virtual void check_interrupt() {}

  /// Runs `work` to its end. A request to stop that arrives meanwhile is thrown afterwards.
  virtual void without_interrupts(c10::function_ref<void()> work) { work(); }

  virtual void print(const std::string& line) { std::cout << line << '\n'; }
};

}  // namespace stoker
