#include "stoker/core/span.h"

#include <ATen/record_function.h>
#include <c10/util/Type.h>

namespace stoker {
namespace {

std::unique_ptr<at::RecordFunction> record_if_watched() {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  return callbacks ? std::make_unique<at::RecordFunction>(std::move(*callbacks)) : nullptr;
}

}  // namespace

Span::Span(const char* name) : record_(record_if_watched()) {
  if (record_) record_->before(std::string(name));
}

Span::Span(const std::type_info& kernel) : record_(record_if_watched()) {
  if (record_) record_->before(c10::demangle(kernel.name()));
}

Span::~Span() = default;

}  // namespace stoker
