#include "stoker/core/tree.h"

#include "stoker/core/overloaded.h"

namespace stoker {

const at::Tensor& Tree::tensor() const {
  const auto* leaf = as<at::Tensor>();
  TORCH_CHECK_TYPE(leaf, "expected a tensor, but the tree holds ", describe());
  return *leaf;
}

const Tree& Tree::operator[](int index) const {
  const auto* list = as<List>();
  TORCH_CHECK_INDEX(list && index >= 0 && index < std::ssize(*list), "there is no entry ", index,
                    " in ", describe());
  return (*list)[index];
}

const Tree& Tree::operator[](std::string_view key) const {
  const Tree* entry = find(key);
  TORCH_CHECK_INDEX(entry, "there is no entry '", key, "' in ", describe());
  return *entry;
}

const Tree* Tree::find(std::string_view key) const {
  if (const auto* dict = as<Dict>()) {
    for (const auto& [name, entry] : *dict) {
      if (name == key) return &entry;
    }
  }
  return nullptr;
}

void Tree::collect(std::vector<at::Tensor>& found) const {
  if (const auto* leaf = as<at::Tensor>(); leaf && leaf->defined()) {
    found.push_back(*leaf);
  } else if (const auto* list = as<List>()) {
    for (const Tree& entry : *list) entry.collect(found);
  } else if (const auto* dict = as<Dict>()) {
    for (const auto& entry : *dict) entry.second.collect(found);
  }
}

std::vector<at::Tensor> Tree::tensors() const {
  std::vector<at::Tensor> found;
  collect(found);
  return found;
}

double Tree::leading_size() const {
  const std::vector<at::Tensor> all = tensors();
  return all.empty() || all[0].dim() == 0 ? 1 : static_cast<double>(all[0].size(0));
}

Tree Tree::map(c10::function_ref<at::Tensor(const at::Tensor&)> change) const {
  Tree changed;
  changed.structure_ = structure_;
  if (const auto* leaf = as<at::Tensor>(); leaf && leaf->defined()) {
    changed.node_ = change(*leaf);
  } else if (const auto* list = as<List>()) {
    List& entries = changed.node_.emplace<List>();
    entries.reserve(list->size());
    for (const Tree& entry : *list) entries.push_back(entry.map(change));
  } else if (const auto* dict = as<Dict>()) {
    Dict& entries = changed.node_.emplace<Dict>();
    entries.reserve(dict->size());
    for (const auto& [name, entry] : *dict) entries.emplace_back(name, entry.map(change));
  } else {
    changed.node_ = node_;
  }
  return changed;
}

std::string Tree::describe() const {
  return std::visit(Overloaded{
                        [](std::monostate) -> std::string { return "no tensor"; },
                        [](const at::Tensor& leaf) -> std::string {
                          return leaf.defined() ? c10::str("a tensor of shape ", leaf.sizes())
                                                : "no tensor";
                        },
                        [](double number) { return c10::str("the number ", number); },
                        [](const List& list) { return c10::str("a list of ", list.size()); },
                        [](const Dict& dict) {
                          std::string keys;
                          for (const auto& entry : dict)
                            keys += (keys.empty() ? "'" : ", '") + entry.first + "'";
                          return "a dict with keys [" + keys + "]";
                        },
                    },
                    node_);
}

}  // namespace stoker
