#pragma once

#include <c10/util/FunctionRef.h>

#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

/// Lets ranks that want different things agree on what to do next.
///
/// In each round every rank names what it wants, and all do the most urgent of those. So a rank
/// that has run out of batches, or has passed a block by, serves the others until its own turn
/// comes, and ranks that are out of step get an error and not a hang.
class Negotiator {
 public:
  /// Most urgent first.
  enum class Kind : uint8_t { gather, choose_unit, reduce, update, gather_rows, barrier };

  struct Item {
    Kind kind;
    int64_t index = 0;

    auto operator<=>(const Item&) const = default;
  };

  explicit Negotiator(ProcessGroup& everyone) : everyone_(everyone) {}

  /// Returns once `wanted` has been done. `serve` does any item, with the largest `value` that was
  /// given for it.
  void request(Item wanted, double value, const char* doing,
               c10::function_ref<void(Item, double)> serve);

  /// It is done once every rank has come to it. If they come to different ones, `request` throws
  /// c10::DistError.
  static Item barrier(const char* name);

 private:
  ProcessGroup& everyone_;
};

}  // namespace stoker::distributed
