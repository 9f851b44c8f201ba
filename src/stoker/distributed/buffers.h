#pragma once

#include "stoker/distributed/comm/coordinator.h"
#include "stoker/distributed/device_mesh.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::distributed {

/// Keeps a model's buffers the same on the ranks that see different samples.
class Buffers {
 public:
  Buffers(Coordinator& coordinator, DeviceMesh& device_mesh, at::Device device)
      : coordinator_(coordinator), device_mesh_(device_mesh), device_(device) {}

  /// Every rank calls it, and gets the values of its peer number `from`. A large buffer is sent
  /// only if some rank has changed it. One whose size differs among the ranks is a cache, and
  /// stays.
  void broadcast(const NamedTensors& buffers, int64_t from);

 private:
  struct Seen {
    const void* address;
    memory::Version version;
  };

  bool may_have_changed(const std::string& name, const at::Tensor& buffer) const;

  Coordinator& coordinator_;
  DeviceMesh& device_mesh_;
  at::Device device_;
  std::unordered_map<std::string, Seen> seen_;
};

}  // namespace stoker::distributed
