#include "stoker/kernels.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {

std::vector<std::string> cpu_variants() {
  std::vector<std::string> names;
  for (const Isa isa : usable_isas()) names.push_back(name_of(isa));
  return names;
}

void pin_cpu_variant(const std::optional<std::string>& name) {
  runtime::pin_isa(name ? std::optional(isa_named(*name, "the variant")) : std::nullopt);
}

}  // namespace stoker
