#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace stoker {

/// An error's message, without the backtrace that torch's own errors carry.
inline std::string message_of(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs ? torchs->what_without_backtrace() : error.what();
}

/// Runs `work`. If that refuses its input, throws c10::ValueError with `context` before the cause.
template <class Work>
auto in_context(const std::string& context, const Work& work) {
  try {
    return work();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(ValueError, context + ": " + error.what_without_backtrace());
  }
}

}  // namespace stoker
