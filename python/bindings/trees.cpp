#include "trees.h"

#include <algorithm>

#include "bindings.h"
#include "stoker/engine/loss.h"

namespace stoker::python {
namespace {

struct PythonStructure final : Tree::Structure {
  PythonStructure(py::handle object, std::vector<at::Tensor> tensors)
      : object(py::reinterpret_borrow<py::object>(object)), tensors(std::move(tensors)) {}

  py::object object;
  std::vector<at::Tensor> tensors;  ///< Those that the tree had at first.
};

/// The engine may let go of one on any thread.
void delete_with_gil(const PythonStructure* structure) {
  const py::gil_scoped_acquire gil;
  delete structure;
}

const PythonStructure& structure_of(const Tree& tree) {
  return static_cast<const PythonStructure&>(*tree.structure());
}

Tree dict_tree(const py::dict& entries, int depth) {
  Tree::Dict dict;
  for (const auto& [key, entry] : entries) {
    if (!entry.is_none()) dict.emplace_back(py::str(key), to_tree(entry, depth - 1));
  }
  return dict;
}

}  // namespace

Tree carrying(Tree tree, py::handle value) {
  tree.set_structure({new PythonStructure(value, tree.tensors()), &delete_with_gil});
  return tree;
}

py::object carried_by(const Tree& tree) { return structure_of(tree).object; }

Tree to_batch(py::handle batch) {
  const py::object tensors = py::module_::import("stoker._tree").attr("tensors_of")(batch);
  Tree::List list;
  for (const py::handle tensor : tensors) list.emplace_back(tensor.cast<at::Tensor>());
  return carrying(std::move(list), batch);
}

py::object from_batch(const Tree& batch) {
  const std::vector<at::Tensor> tensors = batch.tensors();
  if (!batch.structure()) return py::cast(tensors);
  if (std::ranges::equal(tensors, structure_of(batch).tensors, &at::TensorBase::is_same)) {
    return carried_by(batch);
  }
  return py::module_::import("stoker._tree").attr("with_tensors")(carried_by(batch), tensors);
}

Tree to_tree(py::handle value, int depth) {
  if (depth > 0 && PyDict_CheckExact(value.ptr()))
    return dict_tree(py::reinterpret_borrow<py::dict>(value), depth);
  if (py::detail::make_caster<at::Tensor> tensor; tensor.load(value, /*convert=*/false)) {
    return py::detail::cast_op<at::Tensor>(std::move(tensor));
  }
  if (depth > 0 && (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value))) {
    Tree::List list;
    for (const py::handle entry : value) list.push_back(to_tree(entry, depth - 1));
    return list;
  }
  if (depth > 0 && py::hasattr(value, "items"))
    return dict_tree(py::dict(value.attr("items")()), depth);
  if (py::isinstance(value, py::module_::import("numbers").attr("Real"))) {
    return value.cast<double>();
  }
  return {};
}

std::function<Tree(const Tree&)> adapt_forward(const py::function& forward) {
  return [&forward](const Tree& batch) -> Tree {
    const py::gil_scoped_acquire gil;
    const py::tuple returned = forward(batch);
    if (returned[1].is_none()) return to_tree(returned[0]);
    const engine::Loss loss = engine::loss_from(to_tree(returned[0]), engine::DefaultCount(batch));
    return Tree::Dict{{"loss", loss.mean}, {"count", loss.count}, {"leaves", to_tree(returned[1])}};
  };
}

}  // namespace stoker::python
