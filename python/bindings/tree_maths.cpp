// Python keeps a tree's structure, and the maths gets its leaves by their paths.

#include "bindings.h"
#include "stoker/trees.h"

namespace stoker::python {
namespace {

using Named = std::vector<std::pair<std::string, std::variant<at::Tensor, double>>>;

Tree flat_tree(const Named& leaves) {
  Tree::Dict dict;
  for (const auto& [path, leaf] : leaves) {
    dict.emplace_back(path, std::visit([](const auto& value) { return Tree(value); }, leaf));
  }
  return dict;
}

}  // namespace

void bind_tree(py::module_& module) {
  module.def("tree_size", unlocked([](const Named& a) { return tree::tree_size(flat_tree(a)); }));
  module.def("tree_bytes", unlocked([](const Named& a) { return tree::tree_bytes(flat_tree(a)); }));
  module.def("tree_isfinite",
             unlocked([](const Named& a) { return tree::tree_isfinite(flat_tree(a)); }));
  module.def("tree_norm", unlocked([](const Named& a, double order) {
               return tree::tree_norm(flat_tree(a), order);
             }));
  module.def("tree_dot", unlocked([](const Named& a, const Named& b) {
               return tree::tree_dot(flat_tree(a), flat_tree(b));
             }));
  module.def("tree_equal", unlocked([](const Named& a, const Named& b, double rtol, double atol) {
               return tree::tree_equal(flat_tree(a), flat_tree(b), rtol, atol);
             }));
}

}  // namespace stoker::python
