// The one file that sees Gloo's declarations.

#define USE_C10D_GLOO

#include <c10/util/env.h>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "stoker/distributed/comm/world.h"
#include "stoker/distributed/mesh.h"

namespace stoker::distributed {

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, Timeout timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  const std::string interfaces = c10::utils::get_env("GLOO_SOCKET_IFNAME").value_or("");
  for (const std::string& name : tokenize(interfaces, ",")) {
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  }
  if (options->devices.empty()) options->devices.push_back(Gloo::createDefaultDevice());
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

}  // namespace stoker::distributed
