#pragma once

#include <array>
#include <map>

#include "stoker/core/state.h"
#include "stoker/logging.h"

namespace stoker::trainer {

/// The values that wait for the next record of the log. A name belongs to the first of these
/// sources that has used it, and any other's value gets "stoker_" in front.
class LogEntries {
 public:
  enum Source : uint8_t { kHook, kStep, kStoker };

  void add(const Metrics& values, Source source);

  /// Leaves none.
  Metrics take();

  /// Whose the names are.
  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  std::array<Metrics, 3> waiting_;  ///< By source.
  std::map<std::string, int64_t> owners_;
};

}  // namespace stoker::trainer
