#pragma once

#include <span>

#include "stoker/trees.h"

namespace stoker::tree {

using Leaves = std::span<const Tree* const>;

/// The structure that `trees` share, with `combine(path, leaves)` in the place of each leaf: a
/// tensor, a number or an empty node. Dicts are matched by key. Throws c10::ValueError, with the
/// path, where the structures differ.
Tree zip(Leaves trees, c10::function_ref<Tree(const std::string&, Leaves)> combine);

}  // namespace stoker::tree
