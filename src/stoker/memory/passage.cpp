#include "stoker/memory/passage.h"

#include "stoker/memory/graph.h"

namespace stoker::memory {
namespace {

thread_local Passage* innermost = nullptr;

}  // namespace

Passage::Passage(bool packs)
    : saved_(packs ? Pack([this](const at::Tensor& tensor) { return pack(tensor); }) : nullptr),
      outer_(std::exchange(innermost, this)) {}

Passage::~Passage() {
  Passage** link = &innermost;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

Passage* Passage::current() {
  const bool is_in_charge =
      innermost && SavedTensors::current() == &innermost->saved_ && running_backward() < 0;
  return is_in_charge ? innermost : nullptr;
}

}  // namespace stoker::memory
