#pragma once

#include "stoker/core/state.h"

namespace stoker::checkpoint {

/// One of the things that a checkpoint holds. Checkpoints know no more of them than this.
struct Part {
  /// What happens if a checkpoint lacks the part. Unless it is refused, the part stays as it is.
  enum class IfAbsent { refuse, warn, ignore };

  std::string name;
  Stateful object;
  IfAbsent if_absent = IfAbsent::refuse;
};

using Parts = std::vector<Part>;

/// A dict of the parts' states, with their live tensors.
State gather(const Parts& parts);

/// Loads the parts in their order, all or none: if one throws, those before it are put back.
/// `source` names the states in errors.
void restore(const Parts& parts, const State& saved, const std::string& source);

}  // namespace stoker::checkpoint
