#pragma once

#include <ATen/record_function.h>

#include <functional>

namespace stoker::dispatch {

/// Has an op's `name()`, `inputs()` and `operator_schema()`, and at its end any `outputs()`.
using ObservedOp = at::RecordFunction;

/// While it lives, it is told as each of this thread's ops begins and ends, those within others
/// too. Observers of one purpose must end in the reverse of their order, and only the innermost of
/// them is told.
class OpObserver {
 public:
  enum class Purpose : std::uint8_t {
    count,
    measure,
    undo,      ///< Also gets the outputs, and does not hide the outer ones.
    rehearse,  ///< Is told of each `Span`, and not of ops.
  };
  using Callback = std::function<void(const ObservedOp&)>;

  OpObserver(Purpose purpose, Callback begin, Callback end = nullptr);
  ~OpObserver();
  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;

 private:
  template <Purpose Of>
  at::RecordFunctionCallback callback() const;

  Purpose purpose_;
  Callback begin_;
  Callback end_;
  OpObserver* outer_;
  at::CallbackHandle handle_ = 0;
};

/// While it lives, no observer or profiler is told of this thread's ops.
class NoObserversGuard {
  at::RecordFunctionGuard recording_{false};
};

}  // namespace stoker::dispatch
