#pragma once

// Python objects' attributes, kept and put back. In Python code, Ctrl-C could leave that half done.
// All of it needs the GIL.

#include <unordered_set>

#include "bindings.h"
#include "stoker/memory/undo_log.h"

namespace stoker::python {

/// Of modules, their parameters and their buffers: each one's class, which object each attribute
/// names, and what the lists, dicts, sets and deques among those hold.
class Attributes {
 public:
  /// Each root is a module or such a container. Anything else is passed over.
  explicit Attributes(const py::iterable& roots);

  /// Those of the same objects, as they are now.
  Attributes now() const;

  void restore() const;

  /// Which memory the parameters view, and the buffers' values.
  void keep_tensors_in(memory::UndoLog& undo_log) const;

  /// Holds aliases in place of results that have a graph, which may lead to earlier copies of this.
  void let_go_of_graphs();

 private:
  using Objects = std::vector<py::object>;

  Attributes() = default;
  py::dict keep_object(py::handle object);
  void keep_module(py::handle module);
  void keep_container(py::handle container, int depth);

  std::unordered_set<const PyObject*> seen_;
  std::vector<std::pair<py::object, py::object>> classes_;
  std::vector<std::pair<py::object, Objects>> containers_;  ///< A dict's keys and values in turn.
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> buffers_;
};

/// Entries that are put in dicts until `take_back`, or until this is destroyed.
class LentEntries {
 public:
  /// Each pair is a dict and its entries.
  explicit LentEntries(const std::vector<std::pair<py::dict, py::dict>>& loans);
  ~LentEntries() { take_back(); }
  LentEntries(const LentEntries&) = delete;
  LentEntries& operator=(const LentEntries&) = delete;

  /// std::vector<at::Tensor> any that other code has replaced since.
  void take_back() noexcept;

 private:
  struct Loan {
    py::dict holder;
    py::object key;
    py::object value;
    py::object displaced;  ///< Null if the key is new.
  };

  std::vector<Loan> loans_;
};

}  // namespace stoker::python
