#pragma once

#include <span>

#include "stoker/dispatch/saved_tensors.h"

namespace stoker::memory {

/// Follows this thread's forward pass for as long as it lives: what it saves, and its blocks.
class ForwardHooks {
 public:
  virtual ~ForwardHooks();
  ForwardHooks(const ForwardHooks&) = delete;
  ForwardHooks& operator=(const ForwardHooks&) = delete;

  /// Null in a backward pass and within a checkpoint of the user's. Whatever runs there runs twice,
  /// and must do the same both times.
  static ForwardHooks* current();

  virtual dispatch::Unpack pack(const at::Tensor& tensor) = 0;

  /// For the outermost blocks. Returns whether this call is to be recomputed.
  virtual bool enter_block(std::span<const at::Tensor> inputs) = 0;
  virtual void leave_block() noexcept {}

 protected:
  /// Without `packs`, autograd keeps what is saved as it always does.
  explicit ForwardHooks(bool packs);

 private:
  friend class BlockCall;

  dispatch::SavedTensors saved_;
  ForwardHooks* outer_;
  bool is_within_block_ = false;
};

}  // namespace stoker::memory
