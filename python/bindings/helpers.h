#pragma once

#include <pybind11/pybind11.h>

namespace stoker::python {

void bind_arguments(pybind11::module_& module);
void bind_quant(pybind11::module_& module);
void bind_tree(pybind11::module_& module);

}  // namespace stoker::python
