#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "stoker/dispatch/autocast.h"

namespace stoker::dispatch {

class OpTally;
struct EnteredScope;

/// What a scope changes about torch's ops.
struct ScopeSettings {
  bool kernels = false;       ///< Those for the CPU.
  bool cuda_kernels = false;  ///< On any GPU that can run them.
  bool channels_last = false;
  bool without_dropout = false;  ///< Lets two runs that draw masks differently be compared.
  bool is_process_wide = false;  ///< Then it covers all of a program, and not only its passes.
  c10::DeviceType device = c10::kCPU;
  std::optional<c10::ScalarType> autocast;  ///< Nothing leaves torch's autocast as it is.
  std::optional<c10::ScalarType> fp8;       ///< The type of linear layers' forward operands.
  std::shared_ptr<OpTally> tally;           ///< Where routed ops are counted, if anywhere.
  /// Where a model's blocks are counted, if they are to be recomputed.
  std::shared_ptr<std::atomic<int64_t>> recomputed_blocks;

  bool operator==(const ScopeSettings&) const = default;
};

/// One lasting copy for all equal settings. A thread remembers each change of its scope, so a scope
/// that is entered at every step must not bring new settings each time.
std::shared_ptr<const ScopeSettings> shared(const ScopeSettings& settings);

/// Makes the pool torch's CPU allocator, unless the program has set one of its own. Later calls do
/// nothing.
void install_pool();

/// While it lives, the calling thread's ops take Stoker's kernels. Scopes nest; the innermost wins.
/// They may end in any order, as those of Python's generators do.
///
/// An autograd graph remembers the scope that it was built in, and its backward pass runs in that
/// scope wherever it is started. A checkpointed block is thus recomputed exactly as it was first
/// computed, dropout masks included.
class Scope {
 public:
  /// Null settings give plain torch.
  explicit Scope(std::shared_ptr<const ScopeSettings> settings);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  EnteredScope* entered_;  ///< Belongs to the thread that made it.
};

/// While one lives, every thread that is in no `Scope` has Stoker's kernels.
class ProcessScope {
 public:
  ProcessScope();
  ~ProcessScope();
  ProcessScope(const ProcessScope&) = delete;
  ProcessScope& operator=(const ProcessScope&) = delete;

  /// The same for all, with one tally for the life of the process.
  static const std::shared_ptr<const ScopeSettings>& settings();
};

/// The settings for an op that is being called now, or null outside any scope.
const ScopeSettings* current_scope();

/// Whether those are of a `Scope`, and not the process's.
bool is_in_own_scope();

/// For a `Scope` in which ops run just as they do now.
std::shared_ptr<const ScopeSettings> unchanged_scope(c10::DeviceType device);

}  // namespace stoker::dispatch
