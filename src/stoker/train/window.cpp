#include "stoker/train/window.h"

#include <utility>

namespace stoker {

Window::Turn::Turn(Window& window) : window_(&window), lock_(window.mutex_) {
  thread_local std::weak_ptr<Window> latest;
  if (const std::shared_ptr<Window> other = latest.lock(); other && other.get() != &window) {
    other->set_aside();
  }
  latest = window.weak_from_this();

  if (window.micro_batches_ == 0 && window.turns_ == 0) {
    window.parameters_ = window.optimizer_->parameters();
    window.close();
  }
  // Backwards, so that a parameter that is listed twice ends with what its first entry took.
  for (size_t i = window.aside_.size(); i-- > 0;) {
    window.parameters_[i].mutable_grad() = std::move(window.aside_[i]);
  }
  window.aside_.clear();
  ++window.turns_;
}

Window::Turn::~Turn() { --window_->turns_; }

void Window::set_aside() {
  // A window that is locked has moved to another thread and is in use there.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (micro_batches_ == 0 && turns_ == 0) || !aside_.empty()) return;
  aside_.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) {
    aside_.push_back(std::exchange(parameter.mutable_grad(), {}));
  }
}

double Window::add(double count) {
  ++micro_batches_;
  total_count_ += count;
  if (unit_count_ == 0) unit_count_ = count;
  return count == 0 ? 0 : count / unit_count_;
}

void Window::close() {
  if (aside_.empty()) {
    for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }
  aside_.clear();
  micro_batches_ = 0;
  total_count_ = 0;
  unit_count_ = 0;
}

}  // namespace stoker
