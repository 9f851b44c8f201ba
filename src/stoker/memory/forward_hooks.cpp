#include "stoker/memory/forward_hooks.h"

#include <c10/core/GradMode.h>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"

namespace stoker::memory {
namespace {

thread_local ForwardHooks* innermost_passage = nullptr;

}  // namespace

ForwardHooks::ForwardHooks(bool packs)
    : saved_(packs ? dispatch::Pack([this](const at::Tensor& tensor) { return pack(tensor); })
                   : nullptr),
      outer_(std::exchange(innermost_passage, this)) {}

ForwardHooks::~ForwardHooks() {
  ForwardHooks** link = &innermost_passage;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

ForwardHooks* ForwardHooks::current() {
  const bool is_in_charge = innermost_passage &&
                            dispatch::SavedTensors::current() == &innermost_passage->saved_ &&
                            dispatch::running_backward() < 0;
  return is_in_charge ? innermost_passage : nullptr;
}

bool ForwardHooks::enter_block(std::span<const at::Tensor> inputs) {
  const bool is_recomputed = on_enter_block(inputs);
  is_within_block_ = true;
  return is_recomputed;
}

void ForwardHooks::leave_block() noexcept {
  is_within_block_ = false;
  on_leave_block();
}

BlockCall::BlockCall(std::span<const at::Tensor> inputs) {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (!scope || !c10::GradMode::is_enabled()) return;
  if (scope->recomputed_blocks) {
    ++*scope->recomputed_blocks;
    is_recomputed_ = true;
  } else if (ForwardHooks* passage = ForwardHooks::current();
             passage && !passage->is_within_block()) {
    is_recomputed_ = passage->enter_block(inputs);
    passage_ = passage;
  }
}

BlockCall::~BlockCall() {
  if (passage_) passage_->leave_block();
}

bool BlockCall::is_wanted() {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  return scope && c10::GradMode::is_enabled() &&
         (scope->recomputed_blocks || ForwardHooks::current());
}

}  // namespace stoker::memory
