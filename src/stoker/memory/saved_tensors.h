#pragma once

// Takes over the tensors that autograd saves for backward. torch's own default hooks do that for
// Python only.

#include <ATen/core/Tensor.h>

#include <functional>

namespace stoker::memory {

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

}  // namespace stoker::memory
