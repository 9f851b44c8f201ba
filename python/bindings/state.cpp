#include "state.h"

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/checkpoints.h"
#include "stoker/core/overloaded.h"
#include "stoker/io/state_file.h"

namespace stoker::python {
namespace {

py::object state_helper(const char* name) {
  return py::module_::import("stoker._state").attr(name);
}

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

py::object to_encoded(const State& state) {
  return std::visit(Overloaded{[](const auto& plain) { return py::cast(plain); },
                               [](const State::List& entries) -> py::object {
                                 py::list list;
                                 for (const State& entry : entries) list.append(to_encoded(entry));
                                 return list;
                               },
                               [](const State::Dict& entries) -> py::object {
                                 py::dict dict;
                                 for (const auto& [key, entry] : entries) {
                                   dict[py::str(key)] = to_encoded(entry);
                                 }
                                 return dict;
                               }},
                    state.value());
}

/// torch's handler keeps warnings until the call returns, which for `fit` may be in a month.
class PromptWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("warnings").attr("warn")(readable(warning.msg()));
  }

  /// Names from a damaged file, or of a file, need not be UTF-8.
  static py::object readable(const std::string& text) {
    return py::bytes(text).attr("decode")("utf-8", "replace");
  }
};

}  // namespace

State to_state(py::handle value, const std::string& name) {
  return from_encoded(state_helper("encode")(value, name));
}

py::object from_state(const State& state) { return state_helper("decode")(to_encoded(state)); }

void raise_os_error(const std::system_error& error) {
  const py::gil_scoped_acquire gil;
  const py::object raised =
      py::handle(PyExc_OSError)(error.code().value(), PromptWarnings::readable(error.what()));
  py::set_error(py::type::of(raised), raised);
  throw py::error_already_set();
}

void with_files(c10::function_ref<void()> work) {
  try {
    PromptWarnings warnings;
    const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
    const py::gil_scoped_release no_gil;
    work();
  } catch (const std::system_error& error) {
    raise_os_error(error);
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, PromptWarnings::readable(error.what_without_backtrace()));
    throw py::error_already_set();
  }
}

void bind_state(py::module_& module) {
  module.def("load_weights", guarded([](const py::object& model, const Path& path, bool strict) {
               const ModelRef adapted = adapt_model(model);
               const KeyReport keys =
                   result_with_files([&] { return load_weights(adapted, path, strict); });
               return std::pair(keys.missing, keys.unexpected);
             }));
  module.def("save_weights", guarded([](const py::object& model, const Path& path) {
               const ModelRef adapted = adapt_model(model);
               with_files([&] { save_weights(adapted, path); });
             }));
  module.def("export_weights", guarded([](const Path& source, const Path& path, bool ema) {
               with_files([&] { export_weights(source, path, ema); });
             }));
  module.def("inspect", guarded([](const Path& path, bool list_tensors) {
               return PromptWarnings::readable(
                   result_with_files([&] { return inspect(path, list_tensors); }));
             }));
  module.def("wait_for_saves", unlocked([] { checkpoint::writer().wait(); }));
  module.def("write_state_file", guarded([](const Path& path, const py::object& value) {
               const State state = to_state(value);
               with_files([&] { io::write_state_file(path, state); });
             }));
  module.def("read_state_file", guarded([](const Path& path) {
               return from_state(result_with_files([&] { return io::read_state_file(path); }));
             }));
}

}  // namespace stoker::python
