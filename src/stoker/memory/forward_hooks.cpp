#include "stoker/memory/forward_hooks.h"

#include <c10/core/GradMode.h>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"

namespace stoker::memory {
namespace {

thread_local ForwardHooks* innermost_hooks = nullptr;

}  // namespace

ForwardHooks::ForwardHooks(bool packs)
    : saved_(packs ? dispatch::Pack([this](const at::Tensor& tensor) { return pack(tensor); })
                   : nullptr),
      outer_(std::exchange(innermost_hooks, this)) {}

ForwardHooks::~ForwardHooks() {
  ForwardHooks** link = &innermost_hooks;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

ForwardHooks* ForwardHooks::current() {
  const bool is_in_charge = innermost_hooks &&
                            dispatch::SavedTensors::current() == &innermost_hooks->saved_ &&
                            dispatch::running_backward() < 0;
  return is_in_charge ? innermost_hooks : nullptr;
}

BlockCall::BlockCall(std::span<const at::Tensor> inputs) {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (!scope || !c10::GradMode::is_enabled()) return;
  if (scope->recomputed_blocks) {
    ++*scope->recomputed_blocks;
    is_recomputed_ = true;
  } else if (ForwardHooks* hooks = ForwardHooks::current(); hooks && !hooks->is_within_block) {
    is_recomputed_ = hooks->enter_block(inputs);
    hooks->is_within_block = true;
    hooks_ = hooks;
  }
}

BlockCall::~BlockCall() {
  if (!hooks_) return;
  hooks_->is_within_block = false;
  hooks_->leave_block();
}

bool BlockCall::is_wanted() {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  return scope && c10::GradMode::is_enabled() &&
         (scope->recomputed_blocks || ForwardHooks::current());
}

}  // namespace stoker::memory
