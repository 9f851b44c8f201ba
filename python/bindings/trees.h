#pragma once

// How Python's batches and outputs travel through the engine.

#include <torch/csrc/utils/pybind.h>

#include "stoker/core/tree.h"

namespace stoker::python {

namespace py = pybind11;

/// A list of the batch's tensors, with the batch itself as its `structure`.
Tree to_batch(py::handle batch);

/// The batch again, with whatever tensors the list has now. A list with no structure stays one.
py::object from_batch(const Tree& batch);

/// For a value that the engine reads: its tensors, numbers, sequences and mappings, to the depth of
/// a forward function's result. Anything else becomes an empty node.
Tree to_tree(py::handle value, int depth = 1);

/// Lets `tree` carry `value` along, and gives that back. An empty tree serves for a value that the
/// engine only passes on, and spares a search for its tensors.
Tree carrying(Tree tree, py::handle value);
py::object carried_by(const Tree& tree);

/// Around a `stoker._forward.Forward`, which must outlive it. If that hands over its output's
/// leaves, the result is a dict of "loss", "count" and "leaves".
std::function<Tree(const Tree&)> adapt_forward(const py::function& forward);

}  // namespace stoker::python

/// A Tree that is an argument or a result is a batch.
template <>
struct pybind11::detail::type_caster<stoker::Tree> {
  PYBIND11_TYPE_CASTER(stoker::Tree, const_name("object"));

  bool load(handle source, bool /*convert*/) {
    value = stoker::python::to_batch(source);
    return true;
  }

  static handle cast(const stoker::Tree& tree, return_value_policy /*policy*/, handle /*parent*/) {
    return stoker::python::from_batch(tree).release();
  }
};
