#pragma once

// Option tables, from Python.

#include "bindings.h"
#include "stoker/core/option_formats.h"

namespace stoker::python {

OptionValue to_option(std::string_view name, py::handle value);
OptionValues to_options(const py::dict& values);

py::object from_option(const OptionValue& value);
py::dict from_options(const OptionValues& values);

/// The text of a config that is given as text, as bytes or as a path.
std::string config_text(const py::object& source);

/// Makes a Python class of a config struct, with arguments and attributes from its option table.
template <class Config>
py::class_<Config> bind_options(py::module_& module, const char* class_name, const char* doc) {
  const auto changed = [](const Config& config, const py::dict& values) {
    for (const auto& entry : values) Config::options().find(std::string(py::str(entry.first)));
    return Config::options().with(config, to_options(values));
  };
  const auto to_dict = [](const Config& config) {
    return from_options(Config::options().values_of(config));
  };
  const auto from_dict = [=](const py::dict& values) { return changed({}, values); };

  py::class_<Config> bound(module, class_name, doc);
  bound.attr("__module__") = "stoker";
  bound
      .def(py::init(guarded([=](const py::args& in_order, const py::kwargs& values) {
        const std::vector<std::string_view> names = Config::options().names();
        TORCH_CHECK_TYPE(in_order.size() <= names.size(), class_name, " has ", names.size(),
                         " options, but got ", in_order.size());
        for (size_t i = 0; i < in_order.size(); ++i) {
          TORCH_CHECK_TYPE(!values.contains(names[i]), names[i], " is given twice");
          values[py::cast(names[i])] = in_order[i];
        }
        return from_dict(values);
      })))
      .def("replace", guarded([=](const Config& config, const py::kwargs& values) {
             return changed(config, values);
           }),
           "A copy with some options changed.")
      .def("to_dict", to_dict)
      .def_static("from_dict", guarded(from_dict))
      .def("to_json", guarded(&config_to_json<Config>))
      .def_static("from_json", guarded([](const py::object& source) {
                    return config_from_json<Config>(config_text(source));
                  }),
                  "Reads JSON text, bytes, or the file at a pathlib.Path.")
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
             for (const auto& option : Config::options()) {
               if (option.get(config) == option.get({})) continue;
               arguments += c10::str(arguments.empty() ? "" : ", ", option.name, "=",
                                     to_text(option.get(config)));
             }
             return c10::str(class_name, "(", arguments, ")");
           })
      .def(py::pickle(to_dict, from_dict));
  for (const auto& option : Config::options()) {
    bound.def_property_readonly(std::string(option.name).c_str(), [&option](const Config& config) {
      return from_option(option.get(config));
    });
  }
  return bound;
}

}  // namespace stoker::python
