#pragma once

// Functions of whole trees. A path is the keys and indices that lead to a node, joined by dots.
// Trees nested beyond `kMaxDepth` are refused, and so are two of different structures.

#include <cstdint>
#include <string>
#include <vector>

#include "stoker/core/errors.h"
#include "stoker/core/tree.h"

namespace stoker::tree {

inline constexpr int kMaxDepth = 64;  ///< Trees that are nested deeper than this are refused.

/// Applies `change` to each tensor.
Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&)> change, const Tree& tree);

/// Applies `change` to each pair of tensors in the same place. Throws if the structures differ.
Tree tree_map(c10::function_ref<at::Tensor(const at::Tensor&, const at::Tensor&)> change,
              const Tree& first, const Tree& second);

/// Applies `change` to each tensor with its path, such as "layers.0.weight".
Tree tree_map_with_path(c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> change,
                        const Tree& tree);

/// Nested dicts as one, with their keys joined by `separator`.
Tree flatten_dict(const Tree& nested, std::string_view separator = ".");

/// The reverse of `flatten_dict`.
Tree unflatten_dict(const Tree& flat, std::string_view separator = ".");

/// Chooses among tensors.
using Predicate = c10::function_ref<bool(const at::Tensor&)>;

/// The tensors that `keep` holds for, and all else. Each has empty nodes where the other has
/// leaves.
std::pair<Tree, Tree> split(const Tree& tree, Predicate keep);

/// The tree, with empty nodes in place of all but the tensors that `keep` holds for.
inline Tree tree_filter(const Tree& tree, Predicate keep) { return split(tree, keep).first; }

/// The reverse of `split`. Where both have a leaf, the first one's is taken.
Tree merge(const Tree& first, const Tree& second);

/// Casts the floating-point tensors. In FP8, a finite value that is too large saturates.
Tree tree_cast(const Tree& tree, at::ScalarType type);

// In arithmetic, a number in a tree counts as an fp64 tensor of one element.

/// The number of elements.
int64_t tree_size(const Tree& tree);

/// The bytes of the elements. A tied tensor counts each time.
int64_t tree_bytes(const Tree& tree);

/// The norm of all elements as one vector. `order` is 0 or more, or infinity. It sums in fp64, and
/// gives a differentiable fp32 tensor, or fp64 if a tensor is.
at::Tensor tree_norm(const Tree& tree, double order = 2);

/// The dot product of all elements as one vector, summed and typed as `tree_norm` is.
at::Tensor tree_dot(const Tree& first, const Tree& second);

/// Computes `first + alpha second` for each leaf. Shapes are not broadcast.
Tree tree_add(const Tree& first, const Tree& second, double alpha = 1);

/// One tree, with the leaves of all stacked along a new dimension.
Tree tree_stack(const std::vector<Tree>& trees, int64_t dim = 0);

/// The same structure, with zeros.
Tree tree_zeros_like(const Tree& tree);

/// Whether no element is NaN or infinite.
bool tree_isfinite(const Tree& tree);

/// Whether structures, shapes and types are the same, and values within the tolerances of
/// `allclose`. NaN equals nothing.
bool tree_equal(const Tree& first, const Tree& second, double rtol = 0, double atol = 0);

/// Writes safetensors, atomically; or the format of `torch.save`, if the name ends in .pt or .ckpt.
void save(const Tree& tree, const Path& path);

/// Reads what either language's `save` wrote, or any safetensors file. Throws c10::ValueError if
/// the file is damaged, or holds text, which a Tree cannot.
Tree load(const Path& path);

}  // namespace stoker::tree
