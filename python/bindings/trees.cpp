#include "trees.h"

#include <algorithm>

#include "bindings.h"
#include "stoker/engine/loss.h"

namespace stoker::python {
namespace {

using Leaf = std::variant<at::Tensor, double>;

/// The engine may let go of it on any thread.
struct PythonStructure final : Tree::Structure {
  PythonStructure(py::handle object, std::vector<at::Tensor> tensors)
      : object(object.inc_ref()), tensors(std::move(tensors)) {}
  ~PythonStructure() override {
    const py::gil_scoped_acquire gil;
    object.dec_ref();
  }
  PythonStructure(const PythonStructure&) = delete;
  PythonStructure& operator=(const PythonStructure&) = delete;

  py::handle object;
  std::vector<at::Tensor> tensors;  ///< Those that the tree had at first.
};

const PythonStructure& structure_of(const Tree& tree) {
  return static_cast<const PythonStructure&>(*tree.structure());
}

bool has_same_tensors(const Tree& tree) {
  return std::ranges::equal(tree.tensors(), structure_of(tree).tensors, &at::TensorBase::is_same);
}

Tree dict_tree(const py::dict& entries, int depth) {
  Tree::Dict dict;
  for (const auto& [key, entry] : entries) {
    if (!entry.is_none()) dict.emplace_back(py::str(key), to_tree(entry, depth - 1));
  }
  return dict;
}

bool is_one_number(const Tree& tree) {
  return tree.as<double>() || (tree.as<at::Tensor>() && tree.tensor().numel() == 1);
}

}  // namespace

Tree carrying(Tree tree, py::handle value) {
  tree.set_structure(std::make_shared<PythonStructure>(value, tree.tensors()));
  return tree;
}

py::object carried_by(const Tree& tree) {
  return py::reinterpret_borrow<py::object>(structure_of(tree).object);
}

Tree to_batch(py::handle batch) {
  const py::object tensors = py::module_::import("stoker._tree").attr("tensors_of")(batch);
  Tree::List list;
  for (const py::handle tensor : tensors) list.emplace_back(tensor.cast<at::Tensor>());
  return carrying(std::move(list), batch);
}

py::object from_batch(const Tree& batch) {
  if (!batch.structure()) return py::cast(batch.tensors());
  if (has_same_tensors(batch)) return carried_by(batch);
  return py::module_::import("stoker._tree")
      .attr("with_tensors")(carried_by(batch), batch.tensors());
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

/// Gives a dict of "loss", "count", any other single numbers, and last the output's leaves.
std::function<Tree(const Tree&)> adapt_forward(const py::function& forward, bool keeps_output) {
  return [&forward, keeps_output](const Tree& batch) -> Tree {
    const py::gil_scoped_acquire gil;
    const py::tuple returned = forward(batch);
    const Tree step = to_tree(returned[0]);
    const engine::Loss loss = engine::loss_from(step, engine::DefaultCount(batch));
    Tree::Dict result{{"loss", loss.mean}, {"count", loss.count}};
    if (const auto* entries = step.as<Tree::Dict>()) {
      std::ranges::copy_if(*entries, std::back_inserter(result), [](const auto& entry) {
        return entry.first != "loss" && entry.first != "count" && is_one_number(entry.second);
      });
    }
    Tree::List leaves;
    for (const Leaf& leaf : returned[2].cast<std::vector<Leaf>>()) {
      std::visit([&](const auto& value) { leaves.emplace_back(value); }, leaf);
    }
    result.emplace_back(
        "", keeps_output ? carrying(std::move(leaves), returned[1]) : Tree(std::move(leaves)));
    return result;
  };
}

py::object take_output(Tree& result) {
  Tree::Dict entries = *result.as<Tree::Dict>();
  const Tree leaves = std::move(entries.back().second);
  entries.pop_back();
  result = std::move(entries);
  if (has_same_tensors(leaves)) return carried_by(leaves);
  std::vector<Leaf> joined;
  for (const Tree& leaf : *leaves.as<Tree::List>()) {
    joined.push_back(leaf.as<double>() ? Leaf(*leaf.as<double>()) : Leaf(leaf.tensor()));
  }
  return py::module_::import("stoker._forward")
      .attr("with_leaves")(carried_by(leaves), joined, *result["count"].as<double>());
}

}  // namespace stoker::python
