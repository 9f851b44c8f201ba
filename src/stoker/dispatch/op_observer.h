#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <utility>

namespace stoker::dispatch {

/// Has an op's `name()`, `inputs()` and `operator_schema()`, and at its end any `outputs()`.
using ObservedOp = at::RecordFunction;

/// While it lives, it is told as each of this thread's ops begins and ends, those within others
/// too. Observers with one `Tag` must end in the reverse of their order.
template <class Tag>
class OpObserver {
 public:
  struct Options {
    std::function<void(const ObservedOp&)> begin;
    std::function<void(const ObservedOp&)> end;  ///< May be null.
    bool needs_outputs = false;
    bool hides_outer = true;  ///< Whether earlier observers with this tag are not told meanwhile.
    bool of_spans = false;    ///< Whether it is told of each `Span`, and not of ops.
  };

  explicit OpObserver(Options options)
      : options_(std::move(options)), outer_(std::exchange(innermost_, this)) {
    if (outer_) return;
    callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(&on_begin, options_.end ? &on_end : nullptr)
            .needsInputs(!options_.of_spans)
            .needsOutputs(options_.needs_outputs)
            .scopes({options_.of_spans ? at::RecordScope::USER_SCOPE : at::RecordScope::FUNCTION}));
  }

  ~OpObserver() {
    if (!outer_) at::removeCallback(callback_);
    innermost_ = outer_;
  }

  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;

 private:
  const OpObserver* next() const { return options_.hides_outer ? nullptr : outer_; }

  static std::unique_ptr<at::ObserverContext> on_begin(const ObservedOp& op) {
    for (const OpObserver* each = innermost_; each; each = each->next()) each->options_.begin(op);
    return nullptr;
  }

  static void on_end(const ObservedOp& op, at::ObserverContext* /*context*/) {
    for (const OpObserver* each = innermost_; each; each = each->next()) each->options_.end(op);
  }

  /// torch's callbacks take no state, and it hands them on to other threads, where this is null.
  static inline thread_local OpObserver* innermost_ = nullptr;

  Options options_;
  OpObserver* outer_;
  at::CallbackHandle callback_ = 0;
};

/// While it lives, no observer or profiler is told of this thread's ops.
class NoObserversGuard {
  at::RecordFunctionGuard recording_{false};
};

}  // namespace stoker::dispatch
