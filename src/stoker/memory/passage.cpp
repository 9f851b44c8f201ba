#include "stoker/memory/passage.h"

#include "stoker/memory/graph.h"

namespace stoker::memory {
namespace {

thread_local Passage* innermost_passage = nullptr;

}  // namespace

Passage::Passage(bool packs)
    : saved_(packs ? Pack([this](const at::Tensor& tensor) { return pack(tensor); }) : nullptr),
      outer_(std::exchange(innermost_passage, this)) {}

Passage::~Passage() {
  Passage** link = &innermost_passage;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

Passage* Passage::current() {
  const bool is_in_charge = innermost_passage &&
                            SavedTensors::current() == &innermost_passage->saved_ &&
                            running_backward() < 0;
  return is_in_charge ? innermost_passage : nullptr;
}

}  // namespace stoker::memory
