// Dropout that saves one bit an element for backward, where torch saves a float.

#include "stoker/ops/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <mutex>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/scope.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

using kernels::RandomBits;

constexpr double kLevels = 1 << RandomBits::kDigits;

double keep_threshold(double drop) { return std::round((1 - drop) * kLevels); }

/// The definition of RandomBits, on torch's own Philox.
bool reference_bit(RandomBits bits, int64_t index) {
  uint32_t number = 0;
  for (int block = 0; block < RandomBits::kDigits / 4; ++block) {
    at::Philox4_32 philox(bits.seed, /*subsequence=*/block, /*offset=*/index / 32);
    for (int i = 0; i < 4; ++i) number |= (~philox() >> (index % 32) & 1) << (4 * block + i);
  }
  return number < bits.threshold;
}

bool dropout_agrees(Isa isa) {
  constexpr int64_t kSize = 333;
  constexpr RandomBits kBits{.seed = 0x123456789abcdefULL, .threshold = 0xa5c396};
  const at::Tensor input = runtime::sample({kSize});
  const at::Tensor expected = input.clone();
  for (int64_t i = 0; i < kSize; ++i)
    mutable_floats(expected)[i] *= reference_bit(kBits, i) ? 2 : 0;
  return runtime::nearly_equal(apply_mask(isa, input, draw_mask(isa, kBits, kSize), 2), expected);
}

constinit const runtime::KernelChoice kDropoutChoice("dropout", &dropout_agrees);

struct Draw {
  uint64_t seed;  ///< The generator's next number, which a recomputation finds again.
  bool is_torchs;
};

void check_against_first_pass(Draw draw) {
  constexpr size_t kRemembered = 4096;
  thread_local std::deque<Draw> recent;
  if (dispatch::running_backward() >= 0) {
    const auto first = std::ranges::find(recent, draw.seed, &Draw::seed);
    TORCH_CHECK(
        first == recent.end() || first->is_torchs == draw.is_torchs,
        "a dispatch mode, such as FlopCounterMode, covers only the ",
        draw.is_torchs ? "backward" : "forward",
        " pass of a checkpointed block, which would change its dropout masks; have the mode "
        "cover both passes");
    return;
  }
  recent.push_front(draw);
  if (recent.size() > kRemembered) recent.pop_back();
}

struct Dropout : torch::autograd::Function<Dropout> {
  struct Info {
    Isa isa;
    float scale;
    c10::DimVector strides;  ///< The bits follow the order of the output's memory.
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double drop,
                            Isa isa) {
    const at::Tensor output = new_pointwise_result(input);
    const at::Tensor words = draw_mask(isa, next_mask(drop), input.numel());
    const auto scale = static_cast<float>(1 / (1 - drop));
    context->save_for_backward({words});
    SavedInfo<Info>::write(context, {isa, scale, c10::DimVector(output.strides())});
    return apply_mask(isa, laid_out_like(input, output), words, scale, output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const at::Tensor& gradient = gradients[0];
    const at::Tensor words = context->get_saved_variables()[0];
    const auto masked = [&](const at::Tensor& values) {
      return apply_mask(info.isa, values, words, info.scale);
    };
    const auto new_in_order = [&] {
      return at::empty_strided(gradient.sizes(), info.strides, gradient.scalar_type());
    };

    if (needs_torch_ops(gradient)) return {gradient * masked(new_in_order().fill_(1)), {}, {}};
    const bool in_order = gradient.strides() == at::IntArrayRef(info.strides);
    if (in_order) return {masked(gradient), {}, {}};
    const at::Tensor result = masked(new_in_order().copy_(gradient));
    return {laid_out_like(result, new_pointwise_result(gradient, result)), {}, {}};
  }
};

Routed<at::Tensor> dropout(const at::Tensor& input, double drop, bool train) {
  if (!train || drop == 0) return kNothingToDo;
  if (dispatch::current_scope()->without_dropout) return ByTorch{input, nullptr};
  if (!is_plain_float_or_half(input)) return kUnusualTensor;
  if (input.numel() == 0) return kUnusualShape;
  if (!can_drop_with(drop)) return Declined{"a probability next to 0 or 1"};
  const std::optional<Isa> isa = kDropoutChoice.get();
  if (!isa) return kNoKernel;
  return Dropout::apply(input, drop, *isa);
}

void watched_dropout(const at::Tensor& input, double drop, bool train) {
  if (train && can_drop_with(drop)) note_torchs_mask(input);
}

const Route<at::_ops::dropout, &dropout, &at::compositeimplicitautograd::dropout, &changes_dropout,
            &watched_dropout>
    kDropout(On::cpu_and_gpus);

}  // namespace

bool can_drop_with(double drop) {
  return keep_threshold(drop) > 0 && keep_threshold(drop) < kLevels;
}

RandomBits next_mask(double drop) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  const uint64_t seed = generator.get<at::CPUGeneratorImpl>()->random64();
  check_against_first_pass({seed, /*is_torchs=*/false});
  return {seed, static_cast<uint32_t>(keep_threshold(drop))};
}

void note_torchs_mask(const at::Tensor& input) {
  if (!is_plain_cpu(input) || dispatch::is_traced() || !dispatch::current_scope()->kernels) return;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  const uint64_t seed = generator.get<at::CPUGeneratorImpl>()->clone()->random64();
  check_against_first_pass({seed, /*is_torchs=*/true});
}

at::Tensor draw_mask(Isa isa, RandomBits bits, int64_t count) {
  at::Tensor words = at::empty({kernels::divide_up(count, 32)}, at::kInt);
  kernels::run(isa, kernels::DrawMask{bits, words.numel(),
                                      static_cast<uint32_t*>(words.mutable_data_ptr())});
  return words;
}

at::Tensor apply_mask(Isa isa, const at::Tensor& input, const at::Tensor& words, float scale,
                      at::Tensor output) {
  if (!output.defined()) output = input.new_empty_strided(input.sizes(), input.strides());
  kernels::run(isa, kernels::ApplyMask{input.numel(), runtime::array_of(input),
                                       static_cast<const uint32_t*>(words.const_data_ptr()), scale,
                                       runtime::mutable_array_of(output)});
  return output;
}

}  // namespace stoker::ops
