// What Python's forward functions return, as the engine's trees.

#include "bindings.h"
#include "stoker/engine/loss.h"

namespace stoker::python {
namespace {

Tree dict_tree(const py::dict& entries, int depth) {
  Tree::Dict dict;
  for (const auto& [key, entry] : entries) {
    if (!entry.is_none()) dict.emplace_back(py::str(key), to_tree(entry, depth - 1));
  }
  return dict;
}

/// Calls `forward`. Gives its output, and the default count unless that has its own. `outline()`
/// gives the batch as plain dicts and lists.
py::tuple counted(const py::function& forward, const py::function& outline, bool is_from_labels,
                  GuessedCounts* guessed) {
  constexpr int kOutlineDepth = 8;
  Tree batch;
  const DefaultCount count(batch, is_from_labels);
  const py::object output = forward();
  if (own_count(to_tree(output))) return py::make_tuple(output, py::none());
  batch = to_tree(outline(), kOutlineDepth);
  if (const std::optional<double> labels = count.labels()) return py::make_tuple(output, *labels);
  if (guessed) guessed->note(batch);
  return py::make_tuple(output, Samples::in(batch).count);
}

}  // namespace

Forward forward_with_leaves(const py::function& forward) {
  return [&forward](const Tree& batch) -> Tree {
    const py::gil_scoped_acquire gil;
    const py::tuple result = forward(batch.tensors());
    const Loss loss = loss_from(to_tree(result[0]), DefaultCount(batch));
    return Tree::Dict{{"loss", loss.mean}, {"count", loss.count}, {"leaves", to_tree(result[1])}};
  };
}

void bind_counts(py::module_& module) {
  py::class_<GuessedCounts>(module, "GuessedCounts").def(py::init<>());
  module.def("counted", guarded(&counted));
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

}  // namespace stoker::python
