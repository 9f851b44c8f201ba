#pragma once

#include <string_view>
#include <unordered_map>

#include "stoker/core/state.h"

namespace stoker {

/// A dict's entries by key. A State searches its dict for each key, which is too slow for a model's
/// tensors. The dict must outlive this, unchanged.
class StateIndex {
 public:
  explicit StateIndex(const State& dict) : dict_(&dict), entries_(dict.dict().size()) {
    for (const auto& [key, entry] : dict.dict()) entries_.emplace(key, &entry);
  }

  explicit StateIndex(State&&) = delete;

  /// Null if there is none.
  const State* find(std::string_view key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  /// Throws if there is none, as the dict itself does.
  const State& operator[](std::string_view key) const {
    const State* entry = find(key);
    return entry ? *entry : (*dict_)[key];
  }

 private:
  const State* dict_;
  std::unordered_map<std::string_view, const State*> entries_;
};

}  // namespace stoker
