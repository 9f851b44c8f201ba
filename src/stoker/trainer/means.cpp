#include "stoker/trainer/means.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "stoker/core/tensors.h"

namespace stoker::trainer {
namespace {

constexpr size_t kMostUnread = 1024;

/// `item` goes through the dispatcher, which takes microseconds once a step has emptied the caches.
double value_in(const at::Tensor& tensor) {
  return is_plain_float(tensor) ? *floats(tensor) : tensor.item<double>();
}

}  // namespace

Tree::Dict as_step(const Tree& result) {
  if (const auto* dict = result.as<Tree::Dict>()) return *dict;
  const auto* pair = result.as<Tree::List>();
  if (pair && pair->size() == 2) return {{"loss", pair->front()}, {"count", pair->back()}};
  TORCH_CHECK_TYPE(result.as<at::Tensor>(),
                   "a step must give a loss, (loss, count) or a dict, but gave ",
                   result.describe());
  return {{"loss", result}};
}

size_t Means::index_of(const std::string& name) {
  const size_t index = std::ranges::find(sums_, name, &Sum::name) - sums_.begin();
  if (index == sums_.size()) sums_.push_back({name});
  return index;
}

void Means::add(const Tree& step, double count) {
  if (count == 0) return;  // The mean over nothing is NaN.
  for (const auto& [name, entry] : *step.as<Tree::Dict>()) {
    const auto* number = entry.as<double>();
    const auto* tensor = entry.as<at::Tensor>();
    // An output with a row for each sample has one element too, when the batch has one sample.
    const bool is_scalar = tensor && tensor->defined() && !tensor->is_complex() &&
                           (tensor->dim() == 0 || (name == "loss" && tensor->numel() == 1));
    if (name == "count" || !(number || is_scalar)) continue;
    const size_t index = index_of(name);
    sums_[index].count += count;
    if (number || tensor->is_cpu()) {
      sums_[index].total += count * (number ? *number : value_in(*tensor));
    } else {
      unread_.push_back({index, widened(tensor->detach()).squeeze().clone(), count});
    }
  }
  if (unread_.size() >= kMostUnread) read_all();
}

void Means::add(const Means& other) {
  for (const auto& [name, total, count] : other.sums_) {
    Sum& own = sums_[index_of(name)];
    own.total += total;
    own.count += count;
  }
  for (const auto& [sum, value, count] : other.unread_) {
    unread_.push_back({index_of(other.sums_[sum].name), value, count});
  }
  if (unread_.size() >= kMostUnread) read_all();
}

void Means::read_all() const {
  if (unread_.empty()) return;
  const auto unread = std::exchange(unread_, {});
  // One copy for all, since each one waits for the GPU.
  std::vector<at::Tensor> values;
  values.reserve(unread.size());
  for (const auto& entry : unread) values.push_back(entry.value.to(unread.front().value.device()));
  const at::Tensor numbers = at::stack(values).cpu().to(at::kDouble);
  for (size_t i = 0; i < unread.size(); ++i) {
    sums_[unread[i].sum].total += unread[i].count * numbers.const_data_ptr<double>()[i];
  }
}

Metrics Means::values(const std::string& prefix) const {
  read_all();
  std::vector<Sum> sums = sums_;
  const auto loss = std::ranges::find(sums, "loss", &Sum::name);
  if (loss != sums.end()) std::rotate(sums.begin(), loss, loss + 1);
  Metrics means;
  for (const auto& [name, total, count] : sums) {
    merge_metrics(means, {{name.starts_with(prefix) ? name : prefix + name, total / count}});
  }
  return means;
}

State Means::state_dict() const {
  read_all();
  State::Dict sums;
  for (const auto& [name, total, count] : sums_) sums.emplace_back(name, State::List{total, count});
  return sums;
}

void Means::add_sums(const State& sums) {
  for (const auto& [name, sum] : sums.dict()) {
    const std::vector<double> pair = sum.numbers();
    TORCH_CHECK_VALUE(pair.size() == 2, "the mean '", name, "' must be a total and a count");
    Sum& own = sums_[index_of(name)];
    own.total += pair[0];
    own.count += pair[1];
  }
}

void Means::load_state_dict(const State& state) {
  *this = {};
  add_sums(state);
}

}  // namespace stoker::trainer
