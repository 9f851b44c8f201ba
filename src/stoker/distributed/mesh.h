#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace stoker::distributed {

/// Data parallel, fully sharded, and expert, tensor and sequence parallel.
enum class Axis : uint8_t { dp, fsdp, ep, tp, sp };
using Axes = std::vector<Axis>;

inline constexpr std::array<std::string_view, 5> kAxisNames{"dp", "fsdp", "ep", "tp", "sp"};

inline std::string_view name_of(Axis axis) { return kAxisNames[static_cast<size_t>(axis)]; }

/// In any letter case. Throws c10::ValueError for an unknown one.
Axis axis_named(std::string_view name);

/// Ranks laid out along axes, the last of which varies fastest.
class Mesh {
 public:
  /// One size may be -1, and takes the remaining ranks. Axes that are left out have size 1. Throws
  /// c10::ValueError unless the sizes come to `ranks`.
  Mesh(std::span<const int64_t> sizes, std::span<const std::string> names, int64_t ranks);

  /// From text such as "dp:2,tp:2".
  static Mesh parse(const std::string& text, int64_t ranks);

  int64_t ranks() const;
  int64_t size(Axis axis) const;
  int64_t size(const Axes& axes) const;

  /// A rank's place along the axes, the last of which varies fastest.
  int64_t index(const Axes& axes, int64_t rank) const;

  /// The ranks that differ from this one only along the axes, in the order of `index`.
  std::vector<int64_t> peers(const Axes& axes, int64_t rank) const;

  /// What `parse` reads, without the axes of size 1.
  std::string text() const;

  const std::vector<std::pair<Axis, int64_t>>& axes() const { return axes_; }

 private:
  std::vector<std::pair<Axis, int64_t>> axes_;
};

/// Over all of this job's ranks.
Mesh create_mesh(const std::vector<int64_t>& axis_dims = {1, -1, 1, 1, 1},
                 const std::vector<std::string>& axis_names = {"dp", "fsdp", "ep", "tp", "sp"});

/// The axes other than these.
Axes axes_but(const Axes& axes);

}  // namespace stoker::distributed
