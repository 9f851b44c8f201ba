#include "bindings.h"
#include "stoker/quant/frozen.h"
#include "stoker/quantization.h"

namespace stoker::python {

void bind_quant(py::module_& module) {
  using quant::format_named;
  using quant::Quantized;
  using Shape = std::vector<int64_t>;
  using Optional = std::optional<at::Tensor>;

  py::class_<Quantized>(module, "Quantized")
      .def(py::init(guarded([](const std::string& format, const at::Tensor& codes,
                               const at::Tensor& scales, const std::optional<Shape>& shape) {
        return Quantized(format_named(format), codes, scales,
                         shape ? at::OptionalIntArrayRef(*shape) : std::nullopt);
      })))
      .def_property_readonly("codes", &Quantized::codes)
      .def_property_readonly("scales", &Quantized::scales)
      .def("dequantize", unlocked(&Quantized::dequantize))
      .def("multiply", unlocked([](const Quantized& weight, const at::Tensor& input,
                                   const Optional& bias, bool is_transposed) {
             return (is_transposed ? quant::linear : quant::matmul)(input, weight,
                                                                    bias.value_or(at::Tensor()));
           }));
  module.def("quantize", unlocked([](const at::Tensor& tensor, const std::string& format) {
               return quant::quantize(tensor, format_named(format));
             }));
  module.def("straight_through", unlocked([](const at::Tensor& tensor, const std::string& format) {
               return quant::straight_through(tensor, format_named(format));
             }));

  using Modules = std::vector<std::tuple<std::string, std::vector<at::Tensor>, Optional>>;
  module.def("quantized_format",
             guarded([](const std::string& name) { return quant::name_of(format_named(name)); }));
  module.def("plan_conversions", unlocked([](const Modules& modules, const std::string& format,
                                             const std::vector<std::string>& skip) {
               std::vector<quant::ModuleInfo> infos;
               for (const auto& [name, tensors, weight] : modules) {
                 infos.push_back({name, tensors, weight.value_or(at::Tensor())});
               }
               return quant::plan_conversions(infos, format_named(format), skip);
             }));
  module.def("weight_in", guarded([](const std::string& format, const at::Tensor& codes,
                                     const at::Tensor& scale_bits, const Shape& shape) {
               return quant::weight_in(format_named(format), codes, scale_bits, shape);
             }));
}

}  // namespace stoker::python
