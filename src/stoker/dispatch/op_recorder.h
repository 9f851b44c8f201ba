#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "stoker/report.h"

namespace stoker::dispatch {

/// Seconds in Stoker's kernels, and in each of torch's ops that torch computed.
struct OpTimes {
  double kernel_seconds = 0;
  std::map<std::string, profile::OpTime> torch_ops;

  void add(const OpTimes& others);
};

/// While it lives, times the ops of the thread that made it. It sees no op's arguments, and so
/// changes nothing. Any thread may read or destroy it.
class OpRecorder {
 public:
  /// Whether no profiler or other recorder is running. Each would skew the other's times.
  static bool would_be_alone();

  OpRecorder();
  ~OpRecorder();
  OpRecorder(const OpRecorder&) = delete;
  OpRecorder& operator=(const OpRecorder&) = delete;

  /// Of the ops that have ended.
  OpTimes times() const;

 private:
  class Recording;

  std::shared_ptr<Recording> recording_;
  uint64_t callback_;
};

}  // namespace stoker::dispatch
