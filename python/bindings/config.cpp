#include "options.h"
#include "stoker/accelerator.h"
#include "stoker/core/text.h"
#include "stoker/optim/optimizer_config.h"
#include "stoker/precision.h"

namespace stoker::python {
namespace {

std::optional<std::string> as_text(py::handle value) {
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::hasattr(value, "__fspath__")) return py::str(value.attr("__fspath__")());
  if (py::isinstance<distributed::Mesh>(value)) return value.cast<distributed::Mesh>().text();
  if (py::isinstance<py::tuple>(value) && py::len(value) == 2) {
    const py::object spec = value[py::int_(1)];  // Of a partition rule.
    if (py::hasattr(spec, "as_rule"))
      return spec.attr("as_rule")(value[py::int_(0)]).cast<std::string>();
  }
  if (THPDtype_Check(value.ptr()))
    return py::str(value).attr("removeprefix")("torch.").cast<std::string>();
  if (py::isinstance<Policy>(value)) return value.cast<Policy>().text();
  return std::nullopt;
}

/// numpy's numbers and tensors of one element too.
std::optional<double> as_number(py::handle value) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
  if (PyBool_Check(value.ptr())) return std::nullopt;
  const Tree leaf = to_tree(value, 0);
  if (const auto* number = leaf.as<double>()) return *number;
  const auto* tensor = leaf.as<at::Tensor>();
  return tensor && tensor->numel() == 1 ? std::optional(tensor->item<double>()) : std::nullopt;
}

std::optional<OptionValue> as_list(py::handle value) {
  if (!py::isinstance<py::tuple>(value) && !py::isinstance<py::list>(value)) return std::nullopt;
  Numbers numbers;
  std::vector<std::string> texts;
  for (const py::handle entry : value) {
    if (const std::optional<double> number = as_number(entry); number || entry.is_none()) {
      numbers.push_back(number);
    } else if (std::optional<std::string> text = as_text(entry)) {
      texts.push_back(std::move(*text));
    }
  }
  if (texts.size() == py::len(value)) return texts;
  if (numbers.size() == py::len(value)) return numbers;
  return std::nullopt;
}

}  // namespace

OptionValue to_option(std::string_view name, py::handle value) {
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (py::detail::make_caster<int64_t> whole;
      PyLong_Check(value.ptr()) && whole.load(value, false)) {
    return static_cast<int64_t>(whole);
  }
  const bool is_numpys = py::hasattr(value, "__array_interface__");
  if (is_numpys) return to_option(name, value.attr("tolist")());
  if (std::optional<OptionValue> list = as_list(value)) return std::move(*list);
  if (const std::optional<double> number = as_number(value)) return *number;
  if (std::optional<std::string> text = as_text(value)) return std::move(*text);
  TORCH_CHECK_TYPE(false, name, " cannot be ", std::string(py::repr(value)),
                   "; options take None, a bool, a number, text, or a list of numbers or of texts");
}

OptionValues to_options(const py::dict& values) {
  OptionValues options;
  for (const auto& [key, value] : values) {
    const std::string name = py::str(key);
    options.emplace_back(name, to_option(name, value));
  }
  return options;
}

py::object from_option(const OptionValue& value) {
  const auto* numbers = std::get_if<Numbers>(&value);
  return numbers ? py::tuple(py::cast(*numbers)) : py::cast(value);
}

py::dict from_options(const OptionValues& values) {
  py::dict dict;
  for (const auto& [name, value] : values) dict[py::cast(name)] = from_option(value);
  return dict;
}

std::string config_text(const py::object& source) {
  return call_python<std::string>("stoker._files", "config_bytes", source);
}

void bind_config(py::module_& module) {
  bind_options<AcceleratorConfig>(module, "AcceleratorConfig", "The options of an Accelerator.");

  // What both languages' argument parsers share, so that they read the same files and words alike.
  module.attr("MAX_CONFIG_BYTES") = kMaxConfigBytes;
  module.def("parse_config", guarded([](const std::string& text) {
               return to_python<Json::Array, Json::Object>(parse_config(text));
             }));
  module.def("option_from_text",
             [](const std::string& text) { return from_option(option_from_text(text)); });
  module.def("switch_from_text", &switch_from_text);
  module.def("option_name", &option_name);
  module.def("nearest_name", [](const std::string& word, const std::vector<std::string>& known) {
    return std::string(nearest(word, std::vector<std::string_view>(known.begin(), known.end())));
  });
  module.def("optimizer_option_names", &optimizer_option_names);
  module.def("check_optimizer_options", guarded(&check_options));
}

}  // namespace stoker::python
