#include "stoker/core/overloaded.h"
#include "stoker/io/file.h"
#include "stoker/io/state_file.h"
#include "stoker/trees.h"

namespace stoker::tree {
namespace {

State state_of(const Tree& tree, int depth) {
  TORCH_CHECK_VALUE(depth <= State::kMaxDepth, "the tree is nested more than ", State::kMaxDepth,
                    " deep");
  if (const auto* list = tree.as<Tree::List>()) {
    State::List entries;
    for (const Tree& entry : *list) entries.push_back(state_of(entry, depth + 1));
    return entries;
  }
  if (const auto* dict = tree.as<Tree::Dict>()) {
    State::Dict entries;
    for (const auto& [key, entry] : *dict) entries.emplace_back(key, state_of(entry, depth + 1));
    return entries;
  }
  if (const auto* number = tree.as<double>()) return *number;
  if (const auto* tensor = tree.as<at::Tensor>()) return *tensor;
  return {};
}

Tree tree_of(const State& state) {
  return std::visit(Overloaded{[](const auto& leaf) -> Tree { return leaf; },
                               [](std::monostate) -> Tree { return {}; },
                               [](const std::string& text) -> Tree {
                                 TORCH_CHECK_VALUE(false, "it holds the text '", text.substr(0, 80),
                                                   "', and a Tree only tensors and numbers");
                               },
                               [](const State::List& list) -> Tree {
                                 Tree::List entries;
                                 for (const State& entry : list) entries.push_back(tree_of(entry));
                                 return entries;
                               },
                               [](const State::Dict& dict) -> Tree {
                                 // How Python marks a tuple.
                                 if (dict.size() == 1 && dict[0].first == "!tuple")
                                   return tree_of(dict[0].second);
                                 Tree::Dict entries;
                                 for (const auto& [key, entry] : dict)
                                   entries.emplace_back(key, tree_of(entry));
                                 return entries;
                               }},
                    state.value());
}

}  // namespace

void save(const Tree& tree, const Path& path) { io::write_state_file(path, state_of(tree, 0)); }

Tree load(const Path& path) {
  const State state = io::read_state_file(path);
  return io::reading(path, [&] { return tree_of(state); });
}

}  // namespace stoker::tree
