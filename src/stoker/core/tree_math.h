#pragma once

// Arithmetic on whole trees. A number in a tree counts as an fp64 tensor of one element.

#include "stoker/core/tree_structure.h"

namespace stoker::tree {

int64_t tree_size(const Tree& tree);
int64_t tree_bytes(const Tree& tree);

// These two sum in fp64, and give a differentiable fp32 tensor, or fp64 if a tensor is.

/// The norm of all elements as one vector. `order` is 0 or more, or infinity.
at::Tensor tree_norm(const Tree& tree, double order = 2);
at::Tensor tree_dot(const Tree& first, const Tree& second);

/// first + alpha second.
Tree tree_add(const Tree& first, const Tree& second, double alpha = 1);
Tree tree_stack(const std::vector<Tree>& trees, int64_t dim = 0);
Tree tree_zeros_like(const Tree& tree);

bool tree_isfinite(const Tree& tree);

/// Whether structures, shapes and types are the same, and values within the tolerances of
/// `allclose`. NaN equals nothing.
bool tree_equal(const Tree& first, const Tree& second, double rtol = 0, double atol = 0);

}  // namespace stoker::tree
