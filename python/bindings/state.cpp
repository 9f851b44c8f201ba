// State dictionaries and files, from Python.

#include "bindings.h"
#include "collector.h"
#include "stoker/checkpoint/checkpoint.h"
#include "stoker/checkpoint/series.h"
#include "stoker/checkpoint/weights.h"
#include "stoker/checkpoints.h"
#include "stoker/io/state_file.h"

namespace stoker::python {
namespace {

State from_encoded(py::handle value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return std::string(py::str(value));
  if (py::isinstance<py::list>(value)) {
    State::List list;
    for (const py::handle entry : value) list.push_back(from_encoded(entry));
    return list;
  }
  if (py::isinstance<py::dict>(value)) {
    State::Dict dict;
    for (const auto& [key, entry] : value.cast<py::dict>()) {
      dict.emplace_back(py::str(key), from_encoded(entry));
    }
    return dict;
  }
  return value.cast<at::Tensor>();
}

}  // namespace

State to_state(py::handle value, const std::string& name) {
  const CollectorPause pause;
  return from_encoded(call_python<py::object>("stoker._state", "encode", value, name));
}

py::object from_state(const State& state) {
  const CollectorPause pause;
  const py::object encoded = to_python<State::List, State::Dict>(state);
  return call_python<py::object>("stoker._state", "decode", encoded);
}

py::object readable(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

void raise_os_error(const std::system_error& error) {
  const py::gil_scoped_acquire gil;
  const py::object raised = py::handle(PyExc_OSError)(error.code().value(), readable(error.what()));
  py::set_error(py::type::of(raised), raised);
  throw py::error_already_set();
}

void bind_state(py::module_& module) {
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") =
                                                         py::cpp_function(&CollectorPause::end));
  module.def("weights_for",
             guarded([](const py::object& model, const Path& path, const std::string& prefix) {
               const ModelRef adapted = adapt_model(model);
               return with_files([&] { return checkpoint::weights_for(adapted, path, prefix); });
             }));
  module.def("load_weights_from", guarded([](const py::object& model, const State& weights,
                                             const Path& source, bool strict) {
               const ModelRef adapted = adapt_model(model);
               const KeyReport keys = with_files([&] {
                 return checkpoint::load_weights_from(adapted, weights, io::quoted(source), strict);
               });
               return std::pair(keys.missing, keys.unexpected);
             }));
  module.def("save_weights", guarded([](const py::object& model, const Path& path) {
               const ModelRef adapted = adapt_model(model);
               with_files([&] { save_weights(adapted, path); });
             }));
  module.def("export_weights", on_files(&export_weights));
  module.def("weights_to_export", on_files(&checkpoint::weights_to_export));
  module.def("find_checkpoint", on_files(&checkpoint::try_locate));
  module.def("read_parts",
             on_files([](const Path& directory, const std::vector<std::string>& only) {
               return checkpoint::read(directory, only);
             }));
  module.def("inspect", guarded([](const Path& path, bool list_tensors) {
               return readable(with_files([&] { return inspect(path, list_tensors); }));
             }));
  module.def("wait_for_saves", unlocked([] { checkpoint::writer().wait(); }));
  module.def("write_state_file", on_files(&io::write_state_file));
  module.def("read_state_file", on_files(&io::read_state_file));
}

}  // namespace stoker::python
