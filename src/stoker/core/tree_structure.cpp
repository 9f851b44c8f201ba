#include "stoker/core/tree_structure.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

namespace stoker::tree {
namespace {

using Combine = c10::function_ref<Tree(const std::string&, Leaves)>;

void check_depth(int depth) {
  TORCH_CHECK_VALUE(depth <= kMaxDepth, "the tree is nested more than ", kMaxDepth, " deep");
}

const at::Tensor* tensor_in(const Tree& node) {
  const auto* tensor = node.as<at::Tensor>();
  return tensor && tensor->defined() ? tensor : nullptr;
}

template <class Container>
std::optional<size_t> size_as(const Tree& node) {
  const auto* container = node.as<Container>();
  return container ? std::optional(container->size()) : std::nullopt;
}

void check_alike(bool alike, const std::string& path, const Tree& first, const Tree& other) {
  TORCH_CHECK_VALUE(alike, "the trees differ at '", path, "': one has ", first.describe(),
                    " and another ", other.describe());
}

Tree zip_from(const std::string& path, int depth, Leaves trees, Combine combine) {
  check_depth(depth);
  const Tree& first = *trees[0];
  for (const Tree* other : trees) {
    check_alike(size_as<Tree::List>(first) == size_as<Tree::List>(*other) &&
                    size_as<Tree::Dict>(first) == size_as<Tree::Dict>(*other),
                path, first, *other);
  }
  const auto zip_entry = [&](const std::string& key, const auto& entry_of) {
    std::vector<const Tree*> entries;
    for (const Tree* node : trees) {
      check_alike(entries.emplace_back(entry_of(*node)) != nullptr, path, first, *node);
    }
    return zip_from(depth == 0 ? key : path + "." + key, depth + 1, entries, combine);
  };
  if (const auto* list = first.as<Tree::List>()) {
    Tree::List result;
    for (int i = 0; i < std::ssize(*list); ++i) {
      result.push_back(zip_entry(std::to_string(i), [&](const Tree& node) { return &node[i]; }));
    }
    return result;
  }
  if (const auto* dict = first.as<Tree::Dict>()) {
    Tree::Dict result;
    for (size_t i = 0; i < dict->size(); ++i) {
      const std::string& key = (*dict)[i].first;
      result.emplace_back(key, zip_entry(key, [&](const Tree& node) {
                            const auto& in_same_place = (*node.as<Tree::Dict>())[i];
                            return in_same_place.first == key ? &in_same_place.second
                                                              : node.find(key);
                          }));
    }
    return result;
  }
  return combine(path, trees);
}

const Tree::Dict& dict_in(const Tree& tree, std::string_view separator) {
  const auto* dict = tree.as<Tree::Dict>();
  TORCH_CHECK_TYPE(dict, "expected a dict, but got ", tree.describe());
  TORCH_CHECK_VALUE(!separator.empty(), "the separator cannot be empty");
  return *dict;
}

void flatten_into(Tree::Dict& flat, const Tree::Dict& nested, const std::string& prefix,
                  std::string_view separator, int depth) {
  check_depth(depth);
  for (const auto& [key, entry] : nested) {
    if (const auto* inner = entry.as<Tree::Dict>(); inner && !inner->empty()) {
      flatten_into(flat, *inner, c10::str(prefix, key, separator), separator, depth + 1);
    } else {
      flat.emplace_back(prefix + key, entry);
    }
  }
}

/// The keys of `flat` all start with the same `done` characters.
Tree unflatten(const Tree::Dict& flat, size_t done, std::string_view separator, int depth) {
  check_depth(depth);
  std::vector<std::string> keys;
  std::unordered_map<std::string, Tree::Dict> groups;
  for (const auto& entry : flat) {
    const std::string key = entry.first.substr(done, entry.first.find(separator, done) - done);
    if (!groups.contains(key)) keys.push_back(key);
    groups[key].push_back(entry);
  }
  Tree::Dict nested;
  for (const std::string& key : keys) {
    const Tree::Dict& group = groups[key];
    const size_t end = done + key.size();
    const auto leaf = std::ranges::find(group, end, [](auto& entry) { return entry.first.size(); });
    TORCH_CHECK_VALUE(leaf == group.end() || group.size() == 1, "'", leaf->first,
                      "' is both a key and the start of another; rename one");
    nested.emplace_back(key, leaf != group.end()
                                 ? leaf->second
                                 : unflatten(group, end + separator.size(), separator, depth + 1));
  }
  return nested;
}

}  // namespace

Tree zip(Leaves trees, Combine combine) {
  TORCH_CHECK_VALUE(!trees.empty(), "expected at least one tree, but got none");
  return zip_from("", 0, trees, combine);
}

Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&)> change, const Tree& tree) {
  return tree_map_with_path(
      [&](const std::string&, const at::Tensor& leaf) { return change(leaf); }, tree);
}

Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&, const at::Tensor&)> change,
              const Tree& first, const Tree& second) {
  return zip(std::array{&first, &second}, [&](const std::string& path, Leaves leaves) {
    const at::Tensor* left = tensor_in(*leaves[0]);
    const at::Tensor* right = tensor_in(*leaves[1]);
    check_alike(!left == !right, path, *leaves[0], *leaves[1]);
    return left ? Tree(change(*left, *right)) : *leaves[0];
  });
}

Tree tree_map_with_path(c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> change,
                        const Tree& tree) {
  return zip(std::array{&tree}, [&](const std::string& path, Leaves leaves) {
    const at::Tensor* tensor = tensor_in(*leaves[0]);
    return tensor ? Tree(change(path, *tensor)) : *leaves[0];
  });
}

Tree flatten_dict(const Tree& nested, std::string_view separator) {
  Tree::Dict flat;
  flatten_into(flat, dict_in(nested, separator), "", separator, 1);
  std::unordered_set<std::string_view> keys;
  for (const auto& entry : flat) {
    TORCH_CHECK_VALUE(keys.insert(entry.first).second, "two entries flatten to '", entry.first,
                      "'; choose another separator");
  }
  return flat;
}

Tree unflatten_dict(const Tree& flat, std::string_view separator) {
  return unflatten(dict_in(flat, separator), 0, separator, 1);
}

std::pair<Tree, Tree> split(const Tree& tree, Predicate keep) {
  const Tree kept = zip(std::array{&tree}, [&](const std::string&, Leaves leaves) {
    const at::Tensor* tensor = tensor_in(*leaves[0]);
    return tensor && keep(*tensor) ? *leaves[0] : Tree();
  });
  return {kept, zip(std::array{&kept, &tree}, [](const std::string&, Leaves leaves) {
            return tensor_in(*leaves[0]) ? Tree() : *leaves[1];
          })};
}

Tree merge(const Tree& first, const Tree& second) {
  return zip(std::array{&first, &second}, [](const std::string&, Leaves leaves) {
    return *leaves[tensor_in(*leaves[0]) || leaves[0]->as<double>() ? 0 : 1];
  });
}

}  // namespace stoker::tree
