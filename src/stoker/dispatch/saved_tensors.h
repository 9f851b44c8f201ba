#pragma once

// Takes over the tensors that autograd saves for backward. torch's own default hooks do that for
// Python only.

#include <ATen/core/Tensor.h>

#include <functional>

namespace stoker::dispatch {

/// Gives a saved tensor back. It may be called more than once, and on any thread.
using Unpack = std::function<at::Tensor()>;

/// Gets a tensor that is being saved, detached, and keeps whatever its Unpack needs.
using Pack = std::function<Unpack(const at::Tensor&)>;

/// While it lives, `pack` gets what this thread's ops save. The innermost wins, Python's own
/// hooks included. Autograd does not check such tensors for changes in place, so `pack` must.
class SavedTensors {
 public:
  explicit SavedTensors(Pack pack);
  ~SavedTensors();
  SavedTensors(const SavedTensors&) = delete;
  SavedTensors& operator=(const SavedTensors&) = delete;

  /// Null if there is none, or if Python's hooks are within it.
  static const SavedTensors* current();

  /// A null Pack leaves the tensors to autograd.
  bool takes_tensors() const { return pack_ != nullptr; }
  Unpack pack(const at::Tensor& tensor) const { return pack_(tensor); }

 private:
  Pack pack_;
  size_t python_hooks_;
  SavedTensors* outer_;
};

/// Whether any hooks, these or Python's, take what this thread's ops save.
bool has_saved_tensor_hooks();

/// Tells one of Python's pack hooks from another. Null if there is none.
const void* innermost_python_hook();

/// At its end, takes off any of Python's hooks that have been left on since its start.
class PythonHooksGuard {
 public:
  PythonHooksGuard();
  ~PythonHooksGuard();
  PythonHooksGuard(const PythonHooksGuard&) = delete;
  PythonHooksGuard& operator=(const PythonHooksGuard&) = delete;

 private:
  size_t before_;
};

}  // namespace stoker::dispatch
