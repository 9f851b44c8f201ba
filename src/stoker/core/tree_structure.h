#pragma once

// Walking trees side by side, taking them apart and putting them together. A path is the keys and
// indices that lead to a node, joined by dots. Trees nested beyond `kMaxDepth` are refused.

#include <span>

#include "stoker/core/tree.h"

namespace stoker::tree {

inline constexpr int kMaxDepth = 64;

using Leaves = std::span<const Tree* const>;

/// The structure that `trees` share, with `combine(path, leaves)` in the place of each leaf: a
/// tensor, a number or an empty node. Dicts are matched by key. Throws c10::ValueError, with the
/// path, where the structures differ.
Tree zip(Leaves trees, c10::function_ref<Tree(const std::string&, Leaves)> combine);

/// Applies `change` to each tensor, or to each pair of tensors in the same place.
Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&)> change, const Tree& tree);
Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&, const at::Tensor&)> change,
              const Tree& first, const Tree& second);
Tree tree_map_with_path(c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> change,
                        const Tree& tree);

/// Nested dicts as one, with their keys joined by `separator`, and back.
Tree flatten_dict(const Tree& nested, std::string_view separator = ".");
Tree unflatten_dict(const Tree& flat, std::string_view separator = ".");

using Predicate = c10::function_ref<bool(const at::Tensor&)>;

/// The tensors that `keep` holds for, and all else. Each has empty nodes where the other has
/// leaves.
std::pair<Tree, Tree> split(const Tree& tree, Predicate keep);

inline Tree tree_filter(const Tree& tree, Predicate keep) { return split(tree, keep).first; }

/// The reverse of `split`. Where both have a leaf, the first one's is taken.
Tree merge(const Tree& first, const Tree& second);

}  // namespace stoker::tree
