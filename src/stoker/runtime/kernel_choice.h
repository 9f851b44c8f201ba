#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "stoker/hardware/cpu.h"

namespace stoker::runtime {

/// Picks the build of a kernel to run: the fastest that the CPU has and that agrees with torch.
class KernelChoice {
 public:
  enum class Uses : std::uint8_t { vectors, all_features };

  /// `agrees(isa)` runs the kernel beside torch on a small input. It is called at first use, with
  /// torch in its default state. Builds narrower than `narrowest` lose to torch's own op, and run
  /// only when they are pinned.
  constexpr KernelChoice(const char* name, bool (*agrees)(Isa), Isa narrowest = Isa::portable,
                         Uses uses = Uses::vectors)
      : name_(name), agrees_(agrees), narrowest_(narrowest), uses_(uses) {}

  /// Nothing if the op must be left to torch.
  std::optional<Isa> get() const;

 private:
  std::optional<Isa> choose() const;

  const char* name_;
  bool (*agrees_)(Isa);
  Isa narrowest_;
  Uses uses_;
  mutable std::atomic<int> choice_ = -1;         ///< An Isa, or -1 for none.
  mutable std::atomic<int64_t> generation_ = 0;  ///< Of the pin that the choice was made under.
};

/// The pinned instruction set, or else the fastest that the CPU has.
Isa fastest_isa();
bool is_isa_pinned();

/// The features that matmuls and attention multiply with: the fastest whose tiles pass their check.
Isa tile_isa();

/// Pins every kernel to `isa`, as STOKER_CPU in the environment does. Nothing unpins them.
/// Throws c10::ValueError if the CPU cannot run it.
void pin_isa(std::optional<Isa> isa);

/// Whether torch's oneDNN has the CPU's own instructions for this 16-bit type. Never while an
/// instruction set is pinned.
bool is_native_in_torch(at::ScalarType type);

/// Whether matmuls of this type are left to torch: Stoker has no tile for AMX's fp16.
bool leaves_matmuls_to_torch(at::ScalarType type);

/// Runs a kernel's check free of whatever surrounds the op that set it off: a scope, autocast, grad
/// mode, saved-tensor hooks, a memory budget or a dispatch mode.
bool passes_check(c10::function_ref<bool()> check);

/// Warns, and keeps the line for reports.
void note_failed_check(std::string failure);

/// A line for each build of a kernel that has failed its check.
std::vector<std::string> failed_checks();

/// For checks: values in [-1, 1] that depend on `shape` and `salt` alone. No generator is used.
at::Tensor sample(at::IntArrayRef shape, int salt = 0);

/// For checks: equal to fp32 rounding, relative to the largest element. False for NaN.
bool nearly_equal(const at::Tensor& ours, const at::Tensor& torchs);

}  // namespace stoker::runtime
