#include "stoker/distributed/mesh.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <charconv>

#include "stoker/core/text.h"

namespace stoker::distributed {

std::vector<std::string> tokenize(std::string_view text, std::string_view separators) {
  std::vector<std::string> words(1);
  for (const char c : text) {
    if (separators.find(c) != std::string_view::npos) {
      words.emplace_back();
    } else if (c != ' ') {
      words.back() += c;
    }
  }
  if (words.size() == 1 && words.front().empty()) words.clear();
  return words;
}

Axis axis_named(std::string_view name) {
  const auto* found = std::ranges::find(kAxisNames, plain_name(name));
  if (found == kAxisNames.end()) refuse_name("axis", name, kAxisNames);
  return static_cast<Axis>(found - kAxisNames.begin());
}

Axes axes_but(const Axes& axes) {
  Axes others{Axis::dp, Axis::fsdp, Axis::ep, Axis::tp, Axis::sp};
  std::erase_if(others, [&](Axis axis) { return std::ranges::count(axes, axis) > 0; });
  return others;
}

Mesh::Mesh(std::span<const int64_t> sizes, std::span<const std::string> names, int64_t ranks) {
  TORCH_CHECK_VALUE(sizes.size() == names.size(), "a mesh needs a size for each of its ",
                    names.size(), " axes, but got ", sizes.size());
  double known = 1;
  std::vector<std::string> given;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Axis axis = axis_named(names[i]);
    TORCH_CHECK_VALUE(std::ranges::count(axes_, axis, &std::pair<Axis, int64_t>::first) == 0,
                      "the mesh has the axis '", name_of(axis), "' twice");
    TORCH_CHECK_VALUE(sizes[i] >= 1 || (sizes[i] == -1 && std::ranges::count(sizes, -1) == 1),
                      "the mesh's sizes must be 1 or more, or a single -1, but '", name_of(axis),
                      "' has ", sizes[i]);
    axes_.emplace_back(axis, sizes[i]);
    given.push_back(c10::str(name_of(axis), ':', sizes[i]));
    known *= static_cast<double>(std::abs(sizes[i]));
  }
  const bool fits = known <= static_cast<double>(ranks);
  for (auto& [axis, size] : axes_) {
    if (size == -1 && fits) size = ranks / static_cast<int64_t>(known);
  }
  TORCH_CHECK_VALUE(fits && this->ranks() == ranks, "the mesh '", c10::Join(",", given),
                    "' does not match the job's ", ranks,
                    " processes; its sizes must multiply to that, or launch as many as it needs");
}

Mesh Mesh::parse(const std::string& text, int64_t ranks) {
  std::vector<int64_t> sizes;
  std::vector<std::string> names;
  for (const std::string& entry : tokenize(text, ",")) {
    const std::vector<std::string> pair = tokenize(entry, ":=");
    const std::string number = pair.size() == 2 ? pair[1] : "";
    const char* const end = number.data() + number.size();
    const auto [rest, error] = std::from_chars(number.data(), end, sizes.emplace_back());
    TORCH_CHECK_VALUE(error == std::errc() && rest == end,
                      "a mesh is written as 'dp:2,tp:2', but got '", text, "'");
    names.push_back(pair[0]);
  }
  return {sizes, names, ranks};
}

int64_t Mesh::ranks() const { return size(axes_but({})); }

int64_t Mesh::size(Axis axis) const {
  const auto found = std::ranges::find(axes_, axis, &std::pair<Axis, int64_t>::first);
  return found == axes_.end() ? 1 : found->second;
}

int64_t Mesh::size(const Axes& axes) const {
  int64_t product = 1;
  for (const Axis axis : axes) product *= size(axis);
  return product;
}

int64_t Mesh::index(const Axes& axes, int64_t rank) const {
  int64_t index = 0;
  for (const Axis axis : axes) {
    int64_t stride = 1;
    for (auto later = axes_.rbegin(); later != axes_.rend() && later->first != axis; ++later) {
      stride *= later->second;
    }
    index = index * size(axis) + rank / stride % size(axis);
  }
  return index;
}

std::vector<int64_t> Mesh::peers(const Axes& axes, int64_t rank) const {
  const Axes others = axes_but(axes);
  std::vector<int64_t> found(size(axes));
  for (int64_t other = 0; other < ranks(); ++other) {
    if (index(others, other) == index(others, rank)) found[index(axes, other)] = other;
  }
  return found;
}

std::string Mesh::text() const {
  std::vector<std::string> entries;
  for (const auto& [axis, size] : axes_) {
    if (size > 1) entries.push_back(c10::str(name_of(axis), ':', size));
  }
  return entries.empty() ? "dp:1" : c10::Join(",", entries);
}

Mesh create_mesh(const std::vector<int64_t>& axis_dims,
                 const std::vector<std::string>& axis_names) {
  return {axis_dims, axis_names, world_size()};
}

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
