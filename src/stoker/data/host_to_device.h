#pragma once

#include <c10/core/Event.h>

#include <optional>

#include "stoker/core/tree.h"

namespace stoker::data {

/// Brings a batch to the device. On a GPU the copy runs on a stream of its own, beside whatever the
/// GPU still has to do, and work that is queued afterwards waits for it.
class HostToDeviceCopy {
 public:
  HostToDeviceCopy(const Tree& batch, c10::Device device);

  /// Waits for the copy alone, so that the caller may then write to its own tensors again.
  ~HostToDeviceCopy();
  HostToDeviceCopy(const HostToDeviceCopy&) = delete;
  HostToDeviceCopy& operator=(const HostToDeviceCopy&) = delete;

  const Tree& batch() const { return batch_; }

 private:
  Tree batch_;
  std::optional<c10::Event> copied_;
};

}  // namespace stoker::data
