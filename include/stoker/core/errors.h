#pragma once

// Errors. Wrong input throws c10::ValueError or c10::TypeError, and a failing disk FileError.

#include <c10/util/Exception.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

namespace stoker {

/// A file's or a directory's path.
using Path = std::filesystem::path;

/// The system refused to read or write a file. Python sees an OSError.
class FileError : public std::system_error {
 public:
  /// Takes an errno, and a verb such as "write" for the message.
  FileError(int code, std::string_view action, const Path& path)
      : system_error(code, std::generic_category(),
                     c10::str("cannot ", action, " '", path.string(), "'")) {}
};

/// An error's message, without the backtrace that torch's own errors carry.
inline std::string message_of(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs ? torchs->what_without_backtrace() : error.what();
}

/// @cond internal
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
/// @endcond

}  // namespace stoker
