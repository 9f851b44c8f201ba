#pragma once

// State dictionaries and files, from Python.

#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "stoker/core/state.h"

namespace stoker::python {

/// Any value that `stoker._state` can encode, and the reverse. `name` is for errors.
State to_state(py::handle value, const std::string& name = "state");
py::object from_state(const State& state);

/// An attribute's name for a path that every step takes. Python caches its look-ups only for names
/// that it has interned. Needs the GIL.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Throws the OSError for it. Needs no GIL.
[[noreturn]] void raise_os_error(const std::system_error& error);

template <class Work>
auto with_os_errors(const Work& work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    raise_os_error(error);
  }
}

/// Runs long work with files: without the GIL, with its warnings shown as they come, and with the
/// system's refusals as OSError.
void with_files(c10::function_ref<void()> work);

template <class Work>
auto result_with_files(const Work& work) {
  decltype(work()) result{};
  with_files([&] { result = work(); });
  return result;
}

}  // namespace stoker::python
