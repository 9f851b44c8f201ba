#include "stoker/core/state.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "stoker/core/option_formats.h"
#include "stoker/core/overloaded.h"
#include "stoker/core/tensors.h"

namespace stoker {
namespace {

using Copies = std::unordered_map<std::string, at::Tensor>;

State copy_of(const State& state, Copies& copies) {
  if (const auto* tensor = state.as<at::Tensor>(); tensor && tensor->defined()) {
    at::Tensor& copy = copies[identity_of(*tensor)];
    if (!copy.defined()) {
      copy = tensor->detach().to(at::kCPU, tensor->scalar_type(), /*non_blocking=*/false,
                                 /*copy=*/true);
    }
    return copy;
  }
  if (const auto* list = state.as<State::List>()) {
    State::List copied;
    for (const State& entry : *list) copied.push_back(copy_of(entry, copies));
    return copied;
  }
  if (const auto* dict = state.as<State::Dict>()) {
    State::Dict copied;
    for (const auto& [key, entry] : *dict) copied.emplace_back(key, copy_of(entry, copies));
    return copied;
  }
  return state;
}

void collect(const State::Dict& dict, const std::string& prefix, NamedTensors& found) {
  for (const auto& [key, entry] : dict) {
    if (const auto* tensor = entry.as<at::Tensor>()) found.emplace_back(prefix + key, *tensor);
    if (const auto* inner = entry.as<State::Dict>()) collect(*inner, prefix + key + ".", found);
  }
}

}  // namespace

std::string identity_of(const at::Tensor& tensor) {
  const bool is_plain_view = tensor.layout() == at::kStrided && tensor.has_storage() &&
                             tensor.numel() > 0 && !tensor.is_conj() && !tensor.is_neg();
  c10::SmallVector<int64_t, 16> words{reinterpret_cast<intptr_t>(tensor.unsafeGetTensorImpl())};
  if (is_plain_view) {
    words = {reinterpret_cast<intptr_t>(tensor.storage().unsafeGetStorageImpl()),
             tensor.storage_offset(), static_cast<int64_t>(tensor.scalar_type())};
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size_in_bytes()};
}

State State::of(const NamedTensors& tensors) { return Dict(tensors.begin(), tensors.end()); }

State State::of(const std::vector<double>& numbers) { return List(numbers.begin(), numbers.end()); }

State State::of(const OptionValues& options) {
  Dict dict;
  for (const auto& [name, value] : options) dict.emplace_back(name, option_as<State>(value));
  return dict;
}

template <class Kind>
const Kind& State::expect(const char* kind) const {
  const Kind* found = as<Kind>();
  TORCH_CHECK_VALUE(found, "expected ", kind, ", but found ", describe());
  return *found;
}

bool State::flag() const { return expect<bool>("true or false"); }
const std::string& State::text() const { return expect<std::string>("text"); }
const at::Tensor& State::tensor() const { return expect<at::Tensor>("a tensor"); }
const State::List& State::list() const { return expect<List>("a list"); }
const State::Dict& State::dict() const { return expect<Dict>("a dict"); }

double State::number() const {
  if (const auto* whole = as<int64_t>()) return static_cast<double>(*whole);
  const auto* tensor = as<at::Tensor>();
  return tensor && tensor->numel() == 1 ? tensor->item<double>() : expect<double>("a number");
}

int64_t State::integer() const {
  if (const auto* whole = as<int64_t>()) return *whole;
  const double real = number();
  TORCH_CHECK_VALUE(std::abs(real) < 0x1p53 && real == std::trunc(real),
                    "expected an integer, but found ", real);
  return static_cast<int64_t>(real);
}

int64_t State::count() const {
  const int64_t whole = integer();
  TORCH_CHECK_VALUE(whole >= 0 && whole < int64_t{1} << 53, "expected a count, but found ", whole);
  return whole;
}

std::vector<double> State::numbers() const {
  std::vector<double> numbers;
  for (const State& entry : list()) numbers.push_back(entry.number());
  return numbers;
}

OptionValue State::option() const {
  return std::visit(
      Overloaded{[](const auto& plain) -> OptionValue { return plain; },
                 [&](const at::Tensor& /*tensor*/) -> OptionValue { return number(); },
                 [&](const Dict& /*dict*/) -> OptionValue { return number(); },
                 [](const List& list) -> OptionValue {
                   Numbers numbers(list.size());
                   for (size_t i = 0; i < list.size(); ++i) {
                     if (!list[i].is_none()) numbers[i] = list[i].number();
                   }
                   return numbers;
                 }},
      value_);
}

const State* State::find(std::string_view key) const {
  const auto* entries = as<Dict>();
  if (!entries) return nullptr;
  const auto found = std::ranges::find(*entries, key, &Dict::value_type::first);
  return found == entries->end() ? nullptr : &found->second;
}

State* State::find(std::string_view key) {
  return const_cast<State*>(std::as_const(*this).find(key));
}

const State& State::operator[](std::string_view key) const {
  const State* entry = find(key);
  TORCH_CHECK_VALUE(entry, "expected an entry '", key, "', but found ", describe(), " without it");
  return *entry;
}

void State::set(std::string_view key, State entry) {
  dict();
  if (State* found = find(key)) {
    *found = std::move(entry);
  } else {
    std::get<Dict>(value_).emplace_back(key, std::move(entry));
  }
}

NamedTensors State::named_tensors() const {
  NamedTensors found;
  collect(dict(), "", found);
  return found;
}

State State::snapshot() const {
  Copies copies;
  return copy_of(*this, copies);
}

std::string State::describe() const {
  return std::visit(
      Overloaded{
          [](const auto& plain) { return to_text(plain); },
          [](const at::Tensor& tensor) { return c10::str("a tensor of shape ", tensor.sizes()); },
          [](const List& list) { return c10::str("a list of ", list.size()); },
          [](const Dict& dict) { return c10::str("a dict of ", dict.size()); }},
      value_);
}

}  // namespace stoker
