#include "stoker/distributed/grid.h"

namespace stoker::distributed {

Group& Grid::group(const std::string& name, const Axes& axes) {
  std::unique_ptr<Group>& group = groups_[name];
  if (!group) group = std::make_unique<Group>(session_, name, mesh_.peers(axes, rank()), device_);
  return *group;
}

Group& Grid::for_gradients(const Axes& axes) {
  std::vector<std::string_view> names;
  for (const Axis axis : axes) {
    if (size(axis) > 1) names.push_back(name_of(axis));
  }
  return group("gradients over " + c10::Join("+", names), axes);
}

std::map<std::string, int64_t> Grid::bytes_sent() const {
  std::map<std::string, int64_t> sent;
  for (const auto& [name, group] : groups_) {
    if (group && group->bytes_sent() > 0) sent[name] = group->bytes_sent();
  }
  return sent;
}

}  // namespace stoker::distributed
