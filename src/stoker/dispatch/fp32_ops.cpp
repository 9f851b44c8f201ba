// Under Stoker's own mixed precision, the ops that torch's autocast bans, or passes 16-bit tensors
// to although they have no such kernel, run in fp32. A program's own autocast is left as it is.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/route.h"

namespace stoker::dispatch {
namespace {

constexpr std::string_view kBannedOp = "binary_cross_entropy";

// From the types that torch's own table of ops gives for CUDA.
constexpr auto kFp32Families = std::to_array<std::string_view>(
    {"cholesky", "fake_quantize_", "fft_", "igamma", "linalg_", "lu_", "special_"});
constexpr auto kFp32Ops = std::to_array<std::string_view>({"_lu_with_info",
                                                           "angle",
                                                           kBannedOp,
                                                           "complex",
                                                           "ctc_loss",
                                                           "det",
                                                           "geqrf",
                                                           "histc",
                                                           "inverse",
                                                           "logdet",
                                                           "matrix_power",
                                                           "orgqr",
                                                           "nanquantile",
                                                           "ormqr",
                                                           "pinverse",
                                                           "polar",
                                                           "qr",
                                                           "quantile",
                                                           "slogdet",
                                                           "stft",
                                                           "svd",
                                                           "triangular_solve",
                                                           "view_as_complex"});
/// Other names for a view and for a matmul.
constexpr auto kNotFp32Ops = std::to_array<std::string_view>({"linalg_diagonal", "linalg_matmul"});

bool needs_fp32(std::string_view op) {
  const auto has_op = [&](std::string_view family) { return op.starts_with(family); };
  return (std::ranges::any_of(kFp32Families, has_op) || std::ranges::count(kFp32Ops, op) > 0) &&
         std::ranges::count(kNotFp32Ops, op) == 0;
}

class InFp32 final : public c10::OperatorKernel {
 public:
  InFp32(const c10::OperatorHandle& op, c10::DispatchKey key) : key_(key) {
    if (op.hasKernelForDispatchKey(key)) torchs_ = op.getComputedKernelForDispatchKey(key);
  }

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (const ScopeSettings* scope = current_scope(); !scope || !scope->autocast) {
      if (torchs_) return torchs_->callBoxed(handle, keys, stack);
      return handle.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key_), stack);
    }
    const NoAutocastGuard no_autocast(key_);
    const BoxedOp op(handle, *stack);
    for (c10::IValue& argument : op.arguments()) {
      replace_tensors(argument, [](const at::Tensor& tensor) { return widened(tensor); });
    }
    op.run();
  }

 private:
  c10::DispatchKey key_;
  std::optional<c10::SafeKernelFunction> torchs_;
};

void install_fp32_ops() {
  using Key = c10::DispatchKey;
  constexpr std::string_view kAten = "aten::";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const ReplacingKernelsGuard quiet;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with(kAten)) continue;
    const std::string_view bare = std::string_view(name.name).substr(kAten.size());
    const auto op = needs_fp32(bare) ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->schema().is_mutable()) continue;
    for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA, Key::AutocastPrivateUse1}) {
      // Where autocast has a rule, that stands, unless it is a ban.
      if (op->hasKernelForDispatchKey(key) && (bare != kBannedOp || key == Key::AutocastCPU))
        continue;
      detail::register_kernel(
          c10::toString(name), key,
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<InFp32>(*op, key)));
    }
  }
}

[[maybe_unused]] const int kFp32OpsRoute = add_route("ops in fp32", &install_fp32_ops);

}  // namespace
}  // namespace stoker::dispatch
