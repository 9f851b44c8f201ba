#pragma once

#include <c10/util/FunctionRef.h>

#include <unordered_map>

#include "stoker/core/model.h"

namespace stoker::engine {

/// The model's buffers as a window found them, so that one which is skipped or discarded leaves
/// nothing in BatchNorm's statistics and the like.
class BufferSnapshot {
 public:
  explicit BufferSnapshot(ModelRef model) : model_(std::move(model)) {}

  /// Before a forward pass that may be a window's first. It may also be the second of one loss, so
  /// an earlier snapshot stays if the buffers have been spoilt since.
  void take();

  void take_if_none();

  /// These three end the snapshot. The last does not wait for the device that has the flag.
  void drop() { kept_.reset(); }
  void restore();
  void restore_unless(const at::Tensor& flag);

  bool is_empty() const { return !kept_ || kept_->empty(); }

  /// Those that have changed since, by name.
  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  /// Calls `use` on each buffer that has a copy.
  void for_each(c10::function_ref<void(const std::string& name, const at::Tensor& live,
                                       const at::Tensor& kept)>
                    use) const;

  ModelRef model_;
  std::optional<std::unordered_map<std::string, at::Tensor>> kept_;
};

}  // namespace stoker::engine
