#include "stoker/train/config.h"

#include "bindings.h"

namespace stoker::python {
namespace {

OptionValue to_option(std::string_view name, py::handle value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (THPDtype_Check(value.ptr())) {
    return py::str(value).attr("removeprefix")("torch.").cast<std::string>();
  }
  const py::module_ numbers = py::module_::import("numbers");
  try {
    if (py::isinstance(value, numbers.attr("Integral"))) return value.cast<int64_t>();
    if (py::isinstance(value, numbers.attr("Real"))) return value.cast<double>();
    return value.cast<std::vector<std::string>>();
  } catch (const py::cast_error&) {
    TORCH_CHECK_TYPE(false, name, " cannot be ", std::string(py::repr(value)),
                     "; options take None, a bool, a number, text or a list of texts");
  }
}

/// Makes a Python class of a config struct, with keywords and attributes from its option table.
template <class Config>
void bind_options(py::module_& module, const char* class_name, const char* doc) {
  const auto changed = [](Config config, const py::dict& values) {
    for (const auto& [key, value] : values) {
      const std::string name = py::str(key);
      Config::options().find(name);
      Config::options().set(config, name, to_option(name, value));
    }
    return config;
  };
  const auto to_dict = [](const Config& config) {
    py::dict values;
    for (const std::string_view name : Config::options().names()) {
      values[py::cast(name)] = Config::options().find(name).get(config);
    }
    return values;
  };

  py::class_<Config> bound(module, class_name, doc);
  bound.attr("__module__") = "stoker";
  bound.def(py::init(guarded([=](const py::kwargs& values) { return changed({}, values); })))
      .def("replace", guarded([=](const Config& config, const py::kwargs& values) {
             return changed(config, values);
           }),
           "A copy with some options changed.")
      .def("to_dict", to_dict)
      .def("__setattr__",
           guarded([=](Config& config, const py::str& name, const py::object& value) {
             py::dict one;
             one[name] = value;
             config = changed(config, one);
           }))
      .def(
          "__eq__", [=](const Config& a, const Config& b) { return to_dict(a).equal(to_dict(b)); },
          py::is_operator())
      .def("__repr__",
           [class_name](const Config& config) {
             std::string arguments;
             for (const std::string_view name : Config::options().names()) {
               const auto& get = Config::options().find(name).get;
               if (get(config) == get({})) continue;
               arguments +=
                   c10::str(arguments.empty() ? "" : ", ", name, "=", to_text(get(config)));
             }
             return c10::str(class_name, "(", arguments, ")");
           })
      .def(py::pickle(to_dict, [=](const py::dict& values) { return changed({}, values); }));
  for (const std::string_view name : Config::options().names()) {
    bound.def_property_readonly(std::string(name).c_str(), [name](const Config& config) {
      return Config::options().find(name).get(config);
    });
  }
}

}  // namespace

void bind_config(py::module_& module) {
  bind_options<AcceleratorConfig>(module, "AcceleratorConfig",
                                  "The options of an Accelerator, given by keyword.");
}

}  // namespace stoker::python
