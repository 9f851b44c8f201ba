#include "stoker/distributed/device_mesh.h"

namespace stoker::distributed {

ProcessGroup& DeviceMesh::group(const std::string& name, const Axes& axes) {
  std::unique_ptr<ProcessGroup>& group = groups_[name];
  if (!group)
    group = std::make_unique<ProcessGroup>(session_, name, mesh_.peers(axes, rank()), device_);
  return *group;
}

ProcessGroup& DeviceMesh::for_gradients(const Axes& axes) {
  std::vector<std::string_view> names;
  for (const Axis axis : axes) {
    if (size(axis) > 1) names.push_back(name_of(axis));
  }
  return group("gradients over " + c10::Join("+", names), axes);
}

std::map<std::string, int64_t> DeviceMesh::bytes_sent() const {
  std::map<std::string, int64_t> sent;
  for (const auto& [name, group] : groups_) {
    if (group && group->bytes_sent() > 0) sent[name] = group->bytes_sent();
  }
  return sent;
}

}  // namespace stoker::distributed
