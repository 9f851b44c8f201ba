#include "stoker/engine/window.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/optim/norm.h"

namespace stoker::engine {

Window::InPlace::InPlace(Window& window)
    : window_(&window), lock_(window.mutex_), tables_(window.tables_.get()) {
  thread_local std::weak_ptr<Window> latest;
  if (const std::shared_ptr<Window> other = latest.lock(); other && other.get() != &window) {
    other->set_aside();
  }
  latest = window.weak_from_this();

  if (window.was_zeroed()) {
    window.close();
    TORCH_CHECK(false,
                "the gradients were set to zero within an accumulation window, which has lost its "
                "micro-batches; leave out zero_grad(set_to_none=False), as update() clears them");
  }
  window.put_in_place();
  if (window.guards_ == 0) {
    window.parameters_ = window.optimizer_->parameters();
    if (window.micro_batches_ == 0) window.clear();
  }
  ++window.guards_;
}

Window::InPlace::~InPlace() { --window_->guards_; }

void Window::hold_gradients() {
  if (is_aside_) return;
  held_.clear();
  held_versions_.clear();
  for (const at::Tensor& parameter : parameters_) {
    held_.push_back(parameter.grad());
    if (held_.back().defined()) held_versions_.emplace_back(held_.back());
  }
}

bool Window::was_zeroed() const {
  if (held_.empty() || held_versions_.empty()) return false;
  return std::ranges::none_of(held_versions_, &memory::Version::is_current) &&
         std::ranges::all_of(held_, [](const at::Tensor& gradient) {
           return !gradient.defined() || optim::global_norm({&gradient, 1}) == 0;
         });
}

void Window::add_gradients(const std::vector<at::Tensor>& gradients, double factor) {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const at::Tensor weighted = factor == 1 ? gradients[i] : gradients[i].mul(factor);
    at::Tensor& sum = parameters_[i].mutable_grad();
    sum = sum.defined() ? sum.add_(weighted) : weighted;
  }
}

void Window::own_gradients() {
  if (is_aside_) return;
  is_owned_.resize(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    at::Tensor& gradient = parameters_[i].mutable_grad();
    if (!gradient.defined() || is_owned_[i]) continue;
    gradient = gradient.clone();
    is_owned_[i] = true;
  }
}

void Window::set_aside() {
  // A window that is locked has moved to another thread and is in use there.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (micro_batches_ == 0 && guards_ == 0) || is_aside_) return;
  put_in_place();
  hold_gradients();
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  is_aside_ = true;
}

void Window::put_in_place() {
  const auto has_gradient = [](const at::Tensor& parameter) { return parameter.grad().defined(); };
  if (is_aside_ || std::ranges::none_of(parameters_, has_gradient)) {
    for (size_t i = 0; i < held_.size(); ++i) parameters_[i].mutable_grad() = held_[i];
  }
  held_.clear();
  is_aside_ = false;
}

void Window::add(double count) {
  ++micro_batches_;
  total_count_ += count;
}

double Window::weigh(double count) {
  if (unit_count_ == 0) unit_count_ = count;
  return count == 0 ? 0 : count / unit_count_;
}

void Window::close() {
  clear();
  if (!optimizer_->holds_gradients()) return;
  optimizer_->zero_grad();
  clear();  // It may have left zeros.
}

void Window::clear() {
  if (tables_) tables_->review();
  if (!is_aside_) {
    for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }
  held_.clear();
  is_aside_ = false;
  is_owned_.clear();
  micro_batches_ = 0;
  total_count_ = 0;
  unit_count_ = 0;
}

State Window::state_dict(const std::vector<std::string>& names) {
  if (micro_batches_ == 0) return {};
  const InPlace in_place(*this);
  hold_gradients();
  State::Dict gradients;
  for (size_t i = 0; i < held_.size(); ++i) {
    if (held_[i].defined()) gradients.emplace_back(names[i], held_[i]);
  }
  return State::Dict{{"micro_batches", micro_batches_},
                     {"total_count", total_count_},
                     {"unit_count", unit_count_},
                     {"gradients", std::move(gradients)}};
}

void Window::load_state_dict(const State& state, const std::vector<std::string>& names) {
  held_.clear();
  const InPlace in_place(*this);
  close();
  if (state.is_none()) return;
  const NamedTensors saved = state["gradients"].named_tensors();
  std::unordered_map<std::string, at::Tensor> gradients(saved.begin(), saved.end());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& parameter = parameters_[i];
    const at::Tensor& gradient = gradients[names[i]];
    if (!gradient.defined()) continue;
    TORCH_CHECK_VALUE(gradient.sizes() == parameter.sizes(), "the gradient of '", names[i],
                      "' has shape ", gradient.sizes(), ", but the parameter has ",
                      parameter.sizes());
    const at::ScalarType type = parameter.grad_dtype().value_or(gradient.scalar_type());
    parameter.mutable_grad() = gradient.is_sparse()
                                   ? gradient.to(parameter.device(), type)
                                   : at::empty_like(parameter, type).copy_(gradient);
  }
  micro_batches_ = state["micro_batches"].count();
  total_count_ = state["total_count"].number();
  unit_count_ = state["unit_count"].number();
  hold_gradients();
}

}  // namespace stoker::engine
