#pragma once

#include <map>

#include "stoker/distributed.h"
#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

inline constexpr std::array<std::string_view, 5> kAxisNames{"dp", "fsdp", "ep", "tp", "sp"};

inline std::string_view name_of(Axis axis) { return kAxisNames[static_cast<size_t>(axis)]; }

/// In any letter case. Throws c10::ValueError for an unknown one.
Axis axis_named(std::string_view name);

/// The axes other than these.
Axes axes_but(const Axes& axes);

/// The fields of `text` between any of the `separators`, without spaces. Blank text has none.
std::vector<std::string> tokenize(std::string_view text, std::string_view separators);

/// The axes along which ranks have different samples.
inline Axes data_axes() { return {Axis::dp, Axis::fsdp, Axis::ep}; }

/// The axes along which ranks have different gradients to add up.
inline Axes gradient_axes() { return {Axis::dp, Axis::fsdp, Axis::ep, Axis::sp}; }

/// A mesh whose ranks are connected.
class DeviceMesh {
 public:
  DeviceMesh(std::shared_ptr<const Session> session, Mesh mesh, c10::Device device)
      : session_(std::move(session)), mesh_(std::move(mesh)), device_(device) {}

  const Mesh& mesh() const { return mesh_; }
  int64_t rank() const { return session_->rank(); }
  int64_t size(Axis axis) const { return mesh_.size(axis); }
  int64_t index(const Axes& axes) const { return mesh_.index(axes, rank()); }

  /// This rank's group along the axes. The first call connects, and every rank must make it.
  ProcessGroup& along(Axis axis) { return group(std::string(name_of(axis)), {axis}); }

  /// The same for gradients, whose all-reduces must not queue with anything else.
  ProcessGroup& for_gradients(const Axes& axes);

  /// By this rank so far, for each group that has sent any.
  std::map<std::string, int64_t> bytes_sent() const;

 private:
  ProcessGroup& group(const std::string& name, const Axes& axes);

  std::shared_ptr<const Session> session_;
  Mesh mesh_;
  c10::Device device_;
  std::map<std::string, std::unique_ptr<ProcessGroup>> groups_;
};

}  // namespace stoker::distributed
