#include "stoker/memory/forward_hooks.h"

#include "stoker/dispatch/graph.h"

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

}  // namespace stoker::memory
