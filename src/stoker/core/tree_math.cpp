#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>

#include "stoker/core/tensors.h"
#include "stoker/core/tree_structure.h"
#include "stoker/trees.h"

namespace stoker::tree {
namespace {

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
      TORCH_CHECK_VALUE(
          tensor.defined() == tensors[0].defined() && tensor.sizes() == tensors[0].sizes(),
          "the trees differ at '", path, "': one has ", leaves[0]->describe(), " and another ",
          leaf->describe());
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
