#pragma once

#include <c10/util/Type.h>

#include <string>
#include <typeinfo>

namespace stoker {

/// "torch::optim::AdamW" and "stoker::OptimizerOf<stoker::options::AdamW>" are both "AdamW".
template <class Object>
std::string class_name(const Object& object) {
  const std::string qualified = c10::demangle(typeid(object).name());
  const std::string last = qualified.substr(qualified.rfind(':') + 1);
  return last.substr(0, last.find('>'));
}

}  // namespace stoker
