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

  /// Returns whether this call of an outermost block is to be recomputed.
  virtual bool enter_block(std::span<const at::Tensor> inputs) = 0;
  virtual void leave_block() noexcept {}

  bool is_within_block = false;  ///< Kept by BlockCall.

 protected:
  /// Without `packs`, autograd keeps what is saved as it always does.
  explicit ForwardHooks(bool packs);

 private:
  dispatch::SavedTensors saved_;
  ForwardHooks* outer_;
};

/// Lasts as long as one call of a block.
class BlockCall {
 public:
  explicit BlockCall(std::span<const at::Tensor> inputs);
  ~BlockCall();
  BlockCall(const BlockCall&) = delete;
  BlockCall& operator=(const BlockCall&) = delete;

  /// If not, there is no need to make one.
  static bool is_wanted();

  bool is_recomputed() const { return is_recomputed_; }

 private:
  bool is_recomputed_ = false;
  ForwardHooks* hooks_ = nullptr;
};

}  // namespace stoker::memory
