// The costly headers that every batch of the bindings includes.

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
