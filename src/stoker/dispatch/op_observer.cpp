#include "stoker/dispatch/op_observer.h"

#include <array>
#include <utility>

namespace stoker::dispatch {
namespace {

/// torch's callbacks take no state, and it hands them on to other threads, where this is null.
OpObserver*& innermost_observer(OpObserver::Purpose purpose) {
  thread_local std::array<OpObserver*, 4> observers{};
  return observers[static_cast<size_t>(purpose)];
}

}  // namespace

template <OpObserver::Purpose Of>
at::RecordFunctionCallback OpObserver::callback() const {
  static constexpr auto kTell = [](Callback OpObserver::* which, const ObservedOp& op) {
    for (const OpObserver* each = innermost_observer(Of); each; each = each->outer_) {
      (each->*which)(op);
      if (Of != Purpose::undo) break;
    }
  };
  const auto begin = [](const ObservedOp& op) -> std::unique_ptr<at::ObserverContext> {
    kTell(&OpObserver::begin_, op);
    return nullptr;
  };
  const auto end = [](const ObservedOp& op, at::ObserverContext*) { kTell(&OpObserver::end_, op); };
  return at::RecordFunctionCallback(begin, end_ ? +end : nullptr)
      .needsInputs(Of != Purpose::rehearse)
      .needsOutputs(Of == Purpose::undo)
      .scopes({Of == Purpose::rehearse ? at::RecordScope::USER_SCOPE : at::RecordScope::FUNCTION});
}

OpObserver::OpObserver(Purpose purpose, Callback begin, Callback end)
    : purpose_(purpose),
      begin_(std::move(begin)),
      end_(std::move(end)),
      outer_(std::exchange(innermost_observer(purpose), this)) {
  if (outer_) return;
  const std::array callbacks{callback<Purpose::count>(), callback<Purpose::measure>(),
                             callback<Purpose::undo>(), callback<Purpose::rehearse>()};
  handle_ = at::addThreadLocalCallback(callbacks.at(static_cast<size_t>(purpose)));
}

OpObserver::~OpObserver() {
  if (!outer_) at::removeCallback(handle_);
  innermost_observer(purpose_) = outer_;
}

}  // namespace stoker::dispatch
