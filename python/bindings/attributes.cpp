#include "attributes.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace stoker::python {
namespace {

/// Longer containers hold data and no further state, and are not searched.
constexpr size_t kLongestSearched = 128;
constexpr int kDeepestSearched = 4;

PyTypeObject* type_named(const char* module, const char* name) {
  py::object type = py::module_::import(module).attr(name);
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

bool is_module(py::handle value) {
  static PyTypeObject* const module = type_named("torch.nn", "Module");
  return PyObject_TypeCheck(value.ptr(), module) != 0;
}

/// Not a subclass, whose methods may do anything.
bool is_mutable_container(py::handle value) {
  static PyTypeObject* const deque = type_named("collections", "deque");
  static PyTypeObject* const with_default = type_named("collections", "defaultdict");
  const PyTypeObject* type = Py_TYPE(value.ptr());
  return type == &PyODict_Type || type == &PyDict_Type || type == &PyList_Type ||
         type == &PySet_Type || type == deque || type == with_default;
}

std::vector<py::object> contents_of(py::handle container) {
  std::vector<py::object> contents;
  const auto add = [&](py::handle entry) {
    contents.push_back(py::reinterpret_borrow<py::object>(entry));
  };
  if (py::len(container) == 0) return contents;
  if (PyODict_CheckExact(container.ptr())) {  // It keeps an order of its own.
    for (const py::handle item : container.attr("items")()) {
      for (const py::handle key_or_value : item) add(key_or_value);
    }
  } else if (PyDict_Check(container.ptr())) {
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(container)) {
      add(key);
      add(value);
    }
  } else {
    for (const py::handle entry : container) add(entry);
  }
  return contents;
}

void refill(const py::object& container, const std::vector<py::object>& contents) {
  container.attr("clear")();
  if (PyDict_Check(container.ptr())) {
    for (size_t i = 0; i < contents.size(); i += 2) container[contents[i]] = contents[i + 1];
    return;
  }
  container.attr(PySet_Check(container.ptr()) ? "update" : "extend")(py::cast(contents));
}

/// The values of one of a module's own dicts. A scripted module has none.
std::vector<py::handle> members_in(const py::dict& attributes, py::handle name) {
  std::vector<py::handle> members;
  PyObject* const dict = PyDict_GetItem(attributes.ptr(), name.ptr());
  if (!dict || !PyDict_Check(dict)) return members;
  for (const auto& entry : py::reinterpret_borrow<py::dict>(dict)) members.push_back(entry.second);
  return members;
}

}  // namespace

Attributes::Attributes(const py::iterable& roots) {
  for (const py::handle root : roots) is_module(root) ? keep_module(root) : keep_container(root, 0);
  seen_ = {};
}

py::dict Attributes::keep_object(py::handle object) {
  classes_.emplace_back(py::reinterpret_borrow<py::object>(object), py::type::of(object));
  PyObject* const dict = PyObject_GenericGetDict(object.ptr(), nullptr);
  if (!dict) throw py::error_already_set();
  const auto attributes = py::reinterpret_steal<py::dict>(dict);
  keep_container(attributes, 0);
  return attributes;
}

void Attributes::keep_module(py::handle module) {
  static const py::handle parameters = interned("_parameters");
  static const py::handle buffers = interned("_buffers");
  static const py::handle modules = interned("_modules");
  if (!seen_.insert(module.ptr()).second) return;
  const py::dict attributes = keep_object(module);
  const auto keep_tensors = [&](py::handle name, std::vector<at::Tensor>& tensors) {
    for (const py::handle tensor : members_in(attributes, name)) {
      if (tensor.is_none() || !THPVariable_Check(tensor.ptr())) continue;
      keep_object(tensor);
      tensors.push_back(THPVariable_Unpack(tensor.ptr()));
    }
  };
  keep_tensors(parameters, weights_);
  keep_tensors(buffers, buffers_);
  for (const py::handle child : members_in(attributes, modules)) {
    if (is_module(child)) keep_module(child);
  }
}

void Attributes::keep_container(py::handle container, int depth) {
  const bool is_mutable = is_mutable_container(container);
  if (!is_mutable && !PyTuple_CheckExact(container.ptr())) return;
  Objects contents = contents_of(container);
  if (depth == 0 || (depth < kDeepestSearched && contents.size() <= kLongestSearched)) {
    for (const py::object& entry : contents) keep_container(entry, depth + 1);
  }
  if (is_mutable) {
    containers_.emplace_back(py::reinterpret_borrow<py::object>(container), std::move(contents));
  }
}

Attributes Attributes::now() const {
  Attributes present;
  for (const auto& [object, type] : classes_) {
    present.classes_.emplace_back(object, py::type::of(object));
  }
  for (const auto& [container, contents] : containers_) {
    present.containers_.emplace_back(container, contents_of(container));
  }
  return present;
}

void Attributes::restore() const {
  static const py::handle class_name = interned("__class__");
  for (const auto& [object, type] : classes_) {
    if (py::type::handle_of(object).is(type)) continue;
    if (PyObject_GenericSetAttr(object.ptr(), class_name.ptr(), type.ptr()) != 0) {
      throw py::error_already_set();
    }
  }
  std::vector<Objects> replaced;  // Their finalizers must find everything in order.
  for (const auto& [container, contents] : containers_) {
    Objects present = contents_of(container);
    const auto is_same = [](py::handle one, py::handle other) { return one.is(other); };
    if (std::ranges::equal(present, contents, is_same)) continue;
    replaced.push_back(std::move(present));
    refill(container, contents);
  }
}

void Attributes::keep_tensors_in(memory::UndoLog& undo_log) const {
  for (const at::Tensor& weight : weights_) undo_log.keep_view(weight);
  for (const at::Tensor& buffer : buffers_) undo_log.keep(buffer);
}

void Attributes::let_go_of_graphs() {
  for (auto& [container, contents] : containers_) {
    for (py::object& entry : contents) {
      if (!THPVariable_CheckExact(entry.ptr())) continue;
      const at::Tensor& tensor = THPVariable_Unpack(entry.ptr());
      if (!memory::is_ordinary(tensor) || tensor.is_leaf()) continue;
      entry = py::cast(tensor.variable_data().set_requires_grad(true));
    }
  }
}

LentEntries::LentEntries(const std::vector<std::pair<py::dict, py::dict>>& loans) {
  for (const auto& [holder, entries] : loans) {
    for (const auto& [key, value] : entries) {
      loans_.push_back(
          {holder, py::reinterpret_borrow<py::object>(key),
           py::reinterpret_borrow<py::object>(value),
           py::reinterpret_borrow<py::object>(PyDict_GetItem(holder.ptr(), key.ptr()))});
      holder[key] = value;
    }
  }
}

void LentEntries::take_back() noexcept {
  for (const auto& [holder, key, value, displaced] : std::exchange(loans_, {})) {
    if (PyDict_GetItem(holder.ptr(), key.ptr()) != value.ptr()) continue;
    displaced ? PyDict_SetItem(holder.ptr(), key.ptr(), displaced.ptr())
              : PyDict_DelItem(holder.ptr(), key.ptr());
  }
}

}  // namespace stoker::python
