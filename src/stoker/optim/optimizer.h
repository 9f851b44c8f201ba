#pragma once

// What adapters of an `Optimizer`, and code that steps one, share.

#include <ATen/core/Tensor.h>
#include <c10/util/Type.h>

#include <string>
#include <vector>

#include "stoker/optim/param_state.h"
#include "stoker/optimizers.h"

namespace stoker::optim {

/// "torch::optim::AdamW" and "stoker::OptimizerOf<stoker::options::AdamW>" are both "AdamW".
template <class Object>
std::string class_name(const Object& object) {
  const std::string qualified = c10::demangle(typeid(object).name());
  const std::string last = qualified.substr(qualified.rfind(':') + 1);
  return last.substr(0, last.find('>'));
}

/// Whether a class's name is of the Adam family, RMSProp, Adafactor, Lion or Muon.
bool names_normalising_rule(std::string_view name);

/// Those of its state dictionary.
std::vector<at::Tensor> state_tensors(const Optimizer& optimizer);

}  // namespace stoker::optim
