#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  stoker::python::start_devices_through_python();
  stoker::python::bind_config(module);
  stoker::python::bind_state(module);
  stoker::python::bind_ops(module);
  stoker::python::bind_precision(module);
  stoker::python::bind_optim(module);
  stoker::python::bind_optimizer(module);
  stoker::python::bind_quant(module);
  stoker::python::bind_tree(module);
  stoker::python::bind_data(module);
  stoker::python::bind_logging(module);
  stoker::python::bind_memory(module);
  stoker::python::bind_distributed(module);
  stoker::python::bind_planning(module);
  stoker::python::bind_profile(module);
  stoker::python::bind_accelerator(module);
  stoker::python::bind_trainer(module);
  stoker::python::bind_scripts(module);
}
