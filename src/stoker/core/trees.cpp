#include "stoker/trees.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "stoker/core/tensors.h"

namespace stoker::tree {
namespace {

using Leaves = std::span<const Tree* const>;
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

/// The structure that `trees` share, with `combine(path, leaves)` in the place of each leaf: a
/// tensor, a number or an empty node. Dicts are matched by key. Throws c10::ValueError, with the
/// path, where the structures differ.
Tree zip(Leaves trees, Combine combine) {
  TORCH_CHECK_VALUE(!trees.empty(), "expected at least one tree, but got none");
  return zip_from("", 0, trees, combine);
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

using Tensors = std::vector<at::Tensor>;

/// Undefined for an empty node.
at::Tensor tensor_of(const Tree& leaf) {
  if (const auto* number = leaf.as<double>()) return at::scalar_tensor(*number, at::kDouble);
  return leaf.as<at::Tensor>() ? leaf.tensor() : at::Tensor();
}

/// `zip`, for leaves that are all empty or all of one shape. A result of numbers is a number.
Tree zip_tensors(Leaves trees, c10::function_ref<at::Tensor(const Tensors&)> combine) {
  return zip(trees, [&](const std::string& path, Leaves leaves) -> Tree {
    Tensors tensors;
    for (const Tree* leaf : leaves) {
      const at::Tensor& tensor = tensors.emplace_back(tensor_of(*leaf));
      check_alike(tensor.defined() == tensors[0].defined() && tensor.sizes() == tensors[0].sizes(),
                  path, *leaves[0], *leaf);
    }
    if (!tensors[0].defined()) return {};
    at::Tensor result = combine(tensors);
    const bool of_numbers = std::ranges::all_of(leaves, &Tree::as<double>);
    if (of_numbers && result.dim() == 0) return result.item<double>();
    return result;
  });
}

Tensors tensors_of(const Tree& tree) {
  Tensors found;
  zip_tensors(std::array{&tree}, [&](const Tensors& leaf) { return found.emplace_back(leaf[0]); });
  return found;
}

at::Tensor widest(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.is_mps() ? at::kFloat : at::kDouble;
  return tensor.to(tensor.is_complex() ? c10::toComplexType(type) : type);
}

/// Scalars from any devices as one vector, on a GPU if any is there.
at::Tensor gathered(Tensors scalars) {
  const auto remote = std::ranges::find_if_not(scalars, &at::Tensor::is_cpu);
  const at::Tensor zero = widest(
      at::scalar_tensor(0, remote == scalars.end() ? at::Device(at::kCPU) : remote->device()));
  for (at::Tensor& scalar : scalars) scalar = scalar.to(zero.device(), scalar.scalar_type()) + zero;
  scalars.push_back(zero);
  return at::stack(scalars);
}

at::Tensor in_result_type_of(const Tree& tree, const at::Tensor& result) {
  const bool is_wide = std::ranges::any_of(tree.tensors(), [](const at::Tensor& tensor) {
    return c10::toRealValueType(tensor.scalar_type()) == at::kDouble;
  });
  return is_wide ? result : result.to(result.is_complex() ? at::kComplexFloat : at::kFloat);
}

bool are_equal(const at::Tensor& first, const at::Tensor& second, double rtol, double atol) {
  if (first.scalar_type() != second.scalar_type()) return false;
  const at::Tensor left = widened(first);
  const at::Tensor right = widened(second).to(left.device());
  return rtol == 0 && atol == 0 ? left.equal(right) : left.allclose(right, rtol, atol);
}

}  // namespace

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

int64_t tree_size(const Tree& tree) {
  int64_t size = 0;
  for (const at::Tensor& tensor : tensors_of(tree)) size += tensor.numel();
  return size;
}

int64_t tree_bytes(const Tree& tree) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors_of(tree)) bytes += tensor.numel() * tensor.element_size();
  return bytes;
}

at::Tensor tree_norm(const Tree& tree, double order) {
  TORCH_CHECK_VALUE(order >= 0, "the order of a tree's norm must be 0 or more, but got ", order);
  Tensors norms;
  for (const at::Tensor& tensor : tensors_of(tree)) {
    if (tensor.numel() > 0) norms.push_back(at::linalg_vector_norm(widest(tensor), order));
  }
  // The norm of order 0 counts the elements that are not zero.
  return in_result_type_of(tree, at::linalg_vector_norm(gathered(norms), order == 0 ? 1 : order));
}

at::Tensor tree_dot(const Tree& first, const Tree& second) {
  Tensors sums;
  zip_tensors(std::array{&first, &second}, [&](const Tensors& pair) {
    return sums.emplace_back((widest(pair[0]) * widest(pair[1])).sum());
  });
  return in_result_type_of({first, second}, gathered(sums).sum());
}

Tree tree_add(const Tree& first, const Tree& second, double alpha) {
  return zip_tensors(std::array{&first, &second}, [&](const Tensors& pair) {
    return pair[0] + (alpha == 1 ? pair[1] : pair[1] * alpha);
  });
}

Tree tree_stack(const std::vector<Tree>& trees, int64_t dim) {
  std::vector<const Tree*> roots;
  roots.reserve(trees.size());
  for (const Tree& tree : trees) roots.push_back(&tree);
  return zip_tensors(roots, [&](const Tensors& tensors) { return at::stack(tensors, dim); });
}

Tree tree_zeros_like(const Tree& tree) {
  return zip_tensors(std::array{&tree},
                     [](const Tensors& leaf) { return at::zeros_like(leaf[0]); });
}

bool tree_isfinite(const Tree& tree) {
  Tensors flags;
  for (const at::Tensor& tensor : tensors_of(tree)) {
    flags.push_back((is_fp8(tensor.scalar_type()) ? widened(tensor) : tensor).isfinite().all());
  }
  return gathered(flags).sum().item<double>() == static_cast<double>(flags.size());
}

bool tree_equal(const Tree& first, const Tree& second, double rtol, double atol) {
  TORCH_CHECK_VALUE(rtol >= 0 && atol >= 0, "tolerances must be 0 or more, but got rtol=", rtol,
                    " and atol=", atol);
  tensors_of(first);  // Too deep a tree is an error, and not a difference.
  bool equal = true;
  try {
    zip_tensors(std::array{&first, &second}, [&](const Tensors& pair) {
      equal = equal && are_equal(pair[0], pair[1], rtol, atol);
      return pair[0];
    });
  } catch (const c10::ValueError&) {
    return false;
  }
  return equal;
}

}  // namespace stoker::tree
