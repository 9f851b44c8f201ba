#include "stoker/dispatch/scope.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "stoker/allocator/pool.h"
#include "stoker/core/fork_safe_mutex.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/shared_casts.h"

namespace stoker::dispatch {

/// Lasts until the scopes that began after it have ended too, so that autocast is put back in
/// order.
struct EnteredScope {
  std::shared_ptr<const ScopeSettings> settings;
  const void* node = nullptr;  ///< The node that was running when the scope began.
  EnteredScope* outer = nullptr;
  std::optional<Autocast> autocast;
  std::atomic<bool> has_ended = false;  ///< Any thread may finish a generator.
};

namespace {

using Settings = std::shared_ptr<const ScopeSettings>;

/// Which scope each autograd node was made in. A thread numbers its nodes as it makes them, so it
/// is enough to note the numbers at which its scope changed.
class History {
 public:
  static History& instance() {
    static History& history = *new History;
    return history;
  }

  void note_change(const Settings& settings) {
    const uint64_t next_node = at::sequence_number::peek();
    const std::scoped_lock lock(fork_safe_mutex<History>());
    std::vector<Change>& changes = by_thread_[at::RecordFunction::currentThreadId()];
    // A stretch without nodes leaves no trace, so the history of a training loop does not grow.
    if (!changes.empty() && changes.back().first_node == next_node) changes.pop_back();
    if (settings != (changes.empty() ? nullptr : changes.back().settings)) {
      changes.push_back({next_node, settings});
    }
  }

  Settings settings_of(const torch::autograd::Node& node) {
    const std::scoped_lock lock(fork_safe_mutex<History>());
    const std::vector<Change>& changes = by_thread_[node.thread_id()];
    const auto later =
        std::ranges::upper_bound(changes, node.sequence_nr(), {}, &Change::first_node);
    return later == changes.begin() ? nullptr : std::prev(later)->settings;
  }

 private:
  struct Change {
    uint64_t first_node;
    Settings settings;
  };

  std::unordered_map<uint64_t, std::vector<Change>> by_thread_;
};

/// The scope of the node that is running. It is kept in torch's thread-local state, which the
/// engine restores when the node ends and hands on to any backward pass that the node starts.
/// That is how the nodes which a reentrant checkpoint makes during backward get their scope.
struct NodeScope final : c10::DebugInfoBase {
  explicit NodeScope(Settings settings) : settings(std::move(settings)) {}
  Settings settings;
};

thread_local EnteredScope* innermost = nullptr;

std::atomic<int> process_scopes = 0;

/// What this thread has outside its own scopes, as it last saw the process's.
thread_local const Settings* outermost = nullptr;

void note_scope() {
  History::instance().note_change(innermost   ? innermost->settings
                                  : outermost ? *outermost
                                              : nullptr);
}

void set_outermost(const Settings* settings) {
  if (std::exchange(outermost, settings) != settings) note_scope();
}

/// A thread may be within a route when another ends the process's scope, and a route counts on
/// having settings. So such a thread gets some that change nothing.
void follow_process_scope() {
  static const Settings& inert = *new Settings(new ScopeSettings{.is_process_wide = true});
  if (process_scopes > 0) {
    set_outermost(&ProcessScope::settings());
  } else if (outermost) {
    set_outermost(&inert);
  }
}

void leave_ended_scopes() {
  if (!innermost || !innermost->has_ended) return;
  while (innermost && innermost->has_ended) delete std::exchange(innermost, innermost->outer);
  note_scope();
}

}  // namespace

Settings shared(const ScopeSettings& settings) {
  thread_local std::vector<Settings> known;
  const auto found =
      std::ranges::find_if(known, [&](const Settings& old) { return *old == settings; });
  return found != known.end() ? *found
                              : known.emplace_back(std::make_shared<ScopeSettings>(settings));
}

void install_pool() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(&allocator::pool::as_allocator());
    }
  });
}

Scope::Scope(Settings settings) {
  install_pool();
  install_routes();
  leave_ended_scopes();
  auto entered = std::make_unique<EnteredScope>();
  if (settings && settings->autocast) {
    entered->autocast.emplace(settings->device, settings->autocast);
    forget_shared_casts();
  }
  History::instance().note_change(settings);
  entered->settings = std::move(settings);
  entered->node = torch::autograd::get_current_node().get();
  entered->outer = innermost;
  innermost = entered_ = entered.release();
}

Scope::~Scope() {
  entered_->has_ended = true;
  leave_ended_scopes();
}

ProcessScope::ProcessScope() {
  install_pool();
  install_routes();
  ++process_scopes;
  follow_process_scope();
}

ProcessScope::~ProcessScope() {
  if (--process_scopes == 0) set_outermost(nullptr);
}

const Settings& ProcessScope::settings() {
  static const Settings& settings =
      *new Settings(new ScopeSettings{.kernels = true,
                                      .cuda_kernels = true,
                                      .channels_last = true,
                                      .is_process_wide = true,
                                      .tally = std::make_shared<OpTally>()});
  return settings;
}

const ScopeSettings* current_scope() {
  leave_ended_scopes();
  follow_process_scope();
  const auto node = torch::autograd::get_current_node();
  if (!node && innermost) return innermost->settings.get();
  if (!node) return outermost ? outermost->get() : nullptr;
  if (innermost && node.get() == innermost->node) return innermost->settings.get();

  const c10::DebugInfoKind slot = c10::DebugInfoKind::PRODUCER_INFO;  // torch itself leaves it free
  if (const auto* known = dynamic_cast<const NodeScope*>(c10::ThreadLocalDebugInfo::get(slot))) {
    return known->settings.get();
  }
  const auto found = std::make_shared<NodeScope>(History::instance().settings_of(*node));
  c10::ThreadLocalDebugInfo::_push(slot, found);
  return found->settings.get();
}

bool is_in_own_scope() {
  const ScopeSettings* scope = current_scope();
  return scope && !scope->is_process_wide;
}

Settings unchanged_scope(c10::DeviceType device) {
  const ScopeSettings* scope = current_scope();
  ScopeSettings settings = scope ? *scope : ScopeSettings();
  settings.is_process_wide = false;
  settings.device = device;
  return shared(settings);
}

}  // namespace stoker::dispatch
