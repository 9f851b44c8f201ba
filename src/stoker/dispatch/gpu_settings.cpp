#include "stoker/dispatch/gpu_settings.h"

#include <ATen/Context.h>

#include <algorithm>
#include <ranges>

#include "stoker/core/fork_safe_mutex.h"

namespace stoker::dispatch {
namespace {

using at::Float32Backend;
using at::Float32Op;
using Undo = std::function<void()>;

at::Context& context() { return at::globalContext(); }

bool has_tf32(Float32Op op) {
  return context().float32Precision(Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

Undo keep(Float32Backend backend, Float32Op op) {
  return [=, was = context().float32Precision(backend, op)] {
    context().setFloat32Precision(backend, op, was);
  };
}

/// TF32 has an old and a new interface. Setting the old one sets both, but reading it throws in a
/// program that has set only the new.
template <class Value>
Value old_flag_or(Value unset, const auto& read) {
  try {
    return read();
  } catch (const c10::Error&) {
    return unset;
  }
}

void set_tf32_matmuls(bool wanted, std::vector<Undo>& undo) {
  // Inductor reads the old interface, so that too must agree.
  if (old_flag_or(!wanted, [] { return context().allowTF32CuBLAS(); }) == wanted) return;
  const auto was = old_flag_or(at::Float32MatmulPrecision::HIGHEST,
                               [] { return context().float32MatmulPrecision(); });
  undo.push_back(keep(Float32Backend::CUDA, Float32Op::MATMUL));
  undo.push_back(keep(Float32Backend::MKLDNN, Float32Op::MATMUL));
  undo.emplace_back([was] {
    context().setFloat32MatmulPrecision(
        std::array{"highest", "high", "medium"}.at(static_cast<size_t>(was)));
  });
  context().setFloat32MatmulPrecision("highest");
  context().setAllowTF32CuBLAS(wanted);
}

void set_tf32_in_cudnn(bool wanted, std::vector<Undo>& undo) {
  if (has_tf32(Float32Op::CONV) == wanted && has_tf32(Float32Op::RNN) == wanted) return;
  const bool was = old_flag_or(true, [] { return context().allowTF32CuDNN(); });
  undo.push_back(keep(Float32Backend::CUDA, Float32Op::CONV));
  undo.push_back(keep(Float32Backend::CUDA, Float32Op::RNN));
  undo.emplace_back([was] { context().setAllowTF32CuDNN(was); });
  context().setAllowTF32CuDNN(wanted);
  for (const Float32Op op : {Float32Op::CONV, Float32Op::RNN}) {
    // The old interface turns it off by inheriting, and the parent may have it on.
    if (has_tf32(op) != wanted)
      context().setFloat32Precision(Float32Backend::CUDA, op, at::Float32Precision::IEEE);
  }
}

void set_deterministic(std::vector<Undo>& undo) {
  undo.emplace_back([cudnn = context().deterministicCuDNN(),
                     all = context().deterministicAlgorithms(),
                     only_warns = context().deterministicAlgorithmsWarnOnly(),
                     fills = context().deterministicFillUninitializedMemory()] {
    context().setDeterministicCuDNN(cudnn);
    context().setDeterministicAlgorithms(all, only_warns);
    context().setDeterministicFillUninitializedMemory(fills);
  });
  context().setDeterministicCuDNN(true);
  // A program that has chosen for itself may have asked for warnings in place of errors.
  if (context().deterministicAlgorithms()) return;
  context().setDeterministicAlgorithms(true, /*warn_only=*/false);
  context().setDeterministicFillUninitializedMemory(false);
}

/// Oldest first.
std::vector<AppliedGpuSettings*>& in_force() {
  static auto& applied = *new std::vector<AppliedGpuSettings*>;
  return applied;
}

}  // namespace

bool has_tf32_matmuls() { return has_tf32(Float32Op::MATMUL); }
bool has_tf32_convolutions() { return has_tf32(Float32Op::CONV); }

AppliedGpuSettings::AppliedGpuSettings(const GpuSettings* settings) {
  if (!settings) return;
  const std::scoped_lock lock(fork_safe_mutex<GpuSettings>());
  if (const std::optional<bool> tf32 = settings->tf32) {
    set_tf32_matmuls(*tf32, undo_);
    set_tf32_in_cudnn(*tf32, undo_);
  }
  undo_.emplace_back([was = context().benchmarkCuDNN()] { context().setBenchmarkCuDNN(was); });
  if (const std::optional<bool> tunes = settings->cudnn_benchmark)
    context().setBenchmarkCuDNN(*tunes);
  if (settings->deterministic) set_deterministic(undo_);
  in_force().push_back(this);
}

AppliedGpuSettings::~AppliedGpuSettings() {
  if (undo_.empty()) return;
  const std::scoped_lock lock(fork_safe_mutex<GpuSettings>());
  const auto next = in_force().erase(std::ranges::find(in_force(), this));
  if (next == in_force().end()) {
    for (const Undo& undo : std::views::reverse(undo_)) undo();
  } else {
    // Ended out of turn. What the next one found were these settings, so it undoes them too.
    (*next)->undo_.insert((*next)->undo_.begin(), undo_.begin(), undo_.end());
  }
}

}  // namespace stoker::dispatch
