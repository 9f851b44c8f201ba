#include "stoker/runtime/kernel_choice.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/env.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <span>

#include "stoker/allocator/pool.h"
#include "stoker/allocator/spill.h"
#include "stoker/core/fork_safe_mutex.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/scope.h"
#include "stoker/kernels/gemm.h"
#include "stoker/runtime/arrays.h"

namespace stoker::runtime {
namespace {

void require_supported(Isa isa) {
  TORCH_CHECK_VALUE(includes(cpu_isa() | Isa::software_amx, isa), "this CPU cannot run the ",
                    name_of(isa), " kernels; the most it has is ", name_of(cpu_isa()));
  TORCH_CHECK_VALUE(!includes(isa, Isa::amx) || !amx_refusal(),
                    "this process was refused AMX: ", amx_refusal().value_or(""));
}

std::optional<Isa> isa_from_environment() {
  const std::string name = c10::utils::get_env("STOKER_CPU").value_or("");
  if (name.empty()) return std::nullopt;
  const Isa isa = isa_named(name, "STOKER_CPU");
  require_supported(isa);
  return isa;
}

std::atomic<std::optional<Isa>>& pinned() {
  static std::atomic<std::optional<Isa>> isa = isa_from_environment();
  return isa;
}

std::atomic<int64_t> generation = 1;

std::vector<std::string> failures;

bool tile_agrees(Isa isa, const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor c = at::empty({a.size(0), b.size(1)}, at::kFloat);
  kernels::run(isa, kernels::Gemm{.rows = a.size(0),
                                  .columns = b.size(1),
                                  .depth = a.size(1),
                                  .a = {array_of(a), a.stride(0), a.stride(1)},
                                  .b = {array_of(b), b.stride(0), b.stride(1)},
                                  .c = mutable_array_of(c),
                                  .features = isa});
  // A step at a time, torch starts no threads. A child of a later fork would wait for them.
  const at::Tensor expected = at::zeros(c.sizes(), at::kFloat);
  for (int64_t k = 0; k < a.size(1); ++k)
    expected.addcmul_(a.narrow(1, k, 1).to(at::kFloat), b[k].to(at::kFloat));
  return nearly_equal(c, expected);
}

/// The sides are long enough for every tile to be chosen.
bool tiles_agree(Isa isa) {
  if (!has_bf16(isa)) return true;
  const at::Tensor a = sample({65, 67});
  const at::Tensor b = sample({65, 67}, 1);
  const at::Tensor narrow_a = a.to(at::kBFloat16);
  const at::Tensor narrow_b = b.to(at::kBFloat16);
  return tile_agrees(isa, a, b.t()) && tile_agrees(isa, a.t(), b) &&
         tile_agrees(isa, narrow_a, narrow_b.t()) && tile_agrees(isa, narrow_a.t(), narrow_b);
}

constinit const KernelChoice kTileChoice("tile", &tiles_agree, Isa::portable,
                                         KernelChoice::Uses::all_features);

}  // namespace

bool passes_check(c10::function_ref<bool()> check) {
  const dispatch::Scope plain(nullptr);
  const allocator::pool::Unmetered outside_any_budget;
  const allocator::SpillGuard in_memory(nullptr);
  const c10::InferenceMode ordinary_tensors(false);
  const c10::AutoGradMode no_grad(false);
  const dispatch::NoModesGuard defaults;
  return check();
}

void note_failed_check(std::string failure) {
  TORCH_WARN("Stoker: ", failure, "; please report this, with what `stoker info` prints");
  const std::scoped_lock lock(fork_safe_mutex<KernelChoice>());
  failures.push_back(std::move(failure));
}

std::optional<Isa> KernelChoice::get() const {
  // Threads that race here all reach the same answer.
  if (const int64_t now = generation; generation_ != now) {
    const std::optional<Isa> isa = choose();
    choice_ = isa ? static_cast<int>(*isa) : -1;
    generation_ = now;
  }
  const int choice = choice_;
  return choice < 0 ? std::nullopt : std::optional(static_cast<Isa>(choice));
}

std::optional<Isa> KernelChoice::choose() const {
  const Isa fastest = fastest_isa();
  const Isa first = uses_ == Uses::vectors ? vectors_of(fastest) : fastest;
  std::vector<Isa> builds = ranked_isas(first);
  if (builds.front() != first) builds.insert(builds.begin(), first);
  for (const Isa isa : builds) {
    const bool is_pin = isa == first && is_isa_pinned();
    if (!includes(isa, narrowest_) && !is_pin) continue;
    if (passes_check([&] { return agrees_(isa); })) return isa;
    note_failed_check(c10::str("the ", name_of(isa), " build of the ", name_,
                               " kernel disagrees with torch and is not used"));
  }
  return std::nullopt;
}

Isa fastest_isa() {
  if (const std::optional<Isa> pin = pinned()) return *pin;
  static const Isa of_cpu = usable_isas().front();
  return of_cpu;
}

bool is_isa_pinned() { return pinned().load().has_value(); }

void pin_isa(std::optional<Isa> isa) {
  if (isa) require_supported(*isa);
  pinned() = isa;
  ++generation;
}

bool is_native_in_torch(at::ScalarType type) {
  return ((type == at::kBFloat16 && has_bf16(fastest_isa())) ||
          (type == at::kHalf && has_amx(fastest_isa()) && cpu_has_fp16_tiles())) &&
         !is_isa_pinned() && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
}

bool leaves_matmuls_to_torch(at::ScalarType type) {
  return type == at::kHalf && is_native_in_torch(type);
}

std::vector<std::string> failed_checks() {
  const std::scoped_lock lock(fork_safe_mutex<KernelChoice>());
  return failures;
}

at::Tensor sample(at::IntArrayRef shape, int salt) {
  at::Tensor values = at::empty(shape, at::kFloat);
  auto* data = values.mutable_data_ptr<float>();
  for (int64_t i = 0; i < values.numel(); ++i) {
    const auto position = static_cast<double>(i + 1);
    data[i] = static_cast<float>(std::sin(position * (position + salt)));
  }
  return values;
}

bool nearly_equal(const at::Tensor& ours, const at::Tensor& torchs) {
  constexpr float kTolerance = 5e-5F;
  if (ours.sizes() != torchs.sizes()) return false;
  const at::Tensor left = ours.contiguous();
  const at::Tensor right = torchs.to(at::kFloat).contiguous();
  const std::span got(left.const_data_ptr<float>(), left.numel());
  const std::span wanted(right.const_data_ptr<float>(), right.numel());
  float largest = 0;
  for (const float value : wanted) largest = std::max(largest, std::abs(value));
  return std::ranges::equal(
      got, wanted, [&](float a, float b) { return std::abs(a - b) <= kTolerance * largest; });
}

Isa tile_isa() { return kTileChoice.get().value_or(Isa::portable); }

}  // namespace stoker::runtime
