// The default count of a Python forward pass.

#include "bindings.h"
#include "stoker/engine/loss.h"

namespace stoker::python {
namespace {

using namespace engine;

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

void bind_counts(py::module_& module) {
  py::class_<GuessedCounts>(module, "GuessedCounts").def(py::init<>());
  module.def("counted", guarded(&counted));
}

}  // namespace stoker::python
