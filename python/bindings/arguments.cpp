// What both languages' argument parsers share, so that they read the same files and words alike.

#include "options.h"
#include "stoker/core/option_formats.h"
#include "stoker/core/overloaded.h"
#include "stoker/core/text.h"
#include "stoker/optim/optimizer_config.h"

namespace stoker::python {
namespace {

py::object from_json(const Json& json) {
  return std::visit(Overloaded{[](const auto& plain) -> py::object { return py::cast(plain); },
                               [](const Json::Array& entries) -> py::object {
                                 py::list list;
                                 for (const Json& entry : entries) list.append(from_json(entry));
                                 return list;
                               },
                               [](const Json::Object& entries) -> py::object {
                                 py::dict dict;
                                 for (const auto& [key, entry] : entries) {
                                   dict[py::str(key)] = from_json(entry);
                                 }
                                 return dict;
                               }},
                    json.value());
}

}  // namespace

void bind_arguments(py::module_& module) {
  module.attr("MAX_CONFIG_BYTES") = kMaxConfigBytes;
  module.def("parse_config",
             guarded([](const std::string& text) { return from_json(parse_config(text)); }));
  module.def("option_from_text",
             [](const std::string& text) { return from_option(option_from_text(text)); });
  module.def("switch_from_text", &switch_from_text);
  module.def("option_name", &option_name);
  module.def("nearest_name", [](const std::string& word, const std::vector<std::string>& known) {
    return std::string(nearest(word, std::vector<std::string_view>(known.begin(), known.end())));
  });
  module.def("optimizer_option_names", &optimizer_option_names);
  module.def("check_optimizer_options",
             guarded([](const OptimizerConfig& config) { check_options(config); }));
}

}  // namespace stoker::python
