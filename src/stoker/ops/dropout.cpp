// Dropout that saves one bit an element for backward, where torch saves a float. The masks are
// torch's own, drawn from its generator in vectors and on all threads.

#include "stoker/ops/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <mutex>

#include "stoker/dispatch/scope.h"
#include "stoker/kernels/dropout.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

at::Tensor draw_from(const at::Generator& generator, Isa isa, double drop, int64_t size) {
  constexpr int64_t kWords = kernels::Twister::kWords;
  at::Tensor words = at::empty({kernels::divide_up(size, 32)}, at::kInt);
  auto* const source = generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod state = engine.data();
  kernels::Twister twister{state.state_, kWords + 1 - state.left_};
  kernels::run(isa, kernels::DrawMask{&twister, 1 - drop, size,
                                      static_cast<uint32_t*>(words.mutable_data_ptr())});
  state.state_ = twister.words;
  state.next_ = static_cast<uint32_t>(twister.used);
  state.left_ = static_cast<int>(kWords + 1 - twister.used);
  engine.set_data(state);
  source->set_engine(engine);
  return words;
}

/// A torch that has MKL draw its masks, as old releases did, takes only a seed from the twister.
bool torch_draws_from_twister() {
  constexpr int64_t kSize = 5;
  const at::Generator torchs = at::detail::createCPUGenerator();
  at::mt19937 expected = torchs.get<at::CPUGeneratorImpl>()->engine();
  at::empty({kSize}, at::kFloat).bernoulli_(0.5, torchs);
  for (int64_t i = 0; i < 2 * kSize; ++i) expected();
  return torchs.get<at::CPUGeneratorImpl>()->random() == expected();
}

bool dropout_agrees(Isa isa) {
  constexpr int64_t kSize = 1333;
  const at::Generator ours = at::detail::createCPUGenerator();
  const at::Generator torchs = at::detail::createCPUGenerator();
  const at::Tensor input = runtime::sample({kSize});
  const at::Tensor noise = at::empty({kSize}, at::kFloat).bernoulli_(0.75, torchs);
  return runtime::nearly_equal(apply_mask(isa, input, draw_from(ours, isa, 0.25, kSize), 2),
                               input * noise * 2) &&
         ours.get<at::CPUGeneratorImpl>()->random() == torchs.get<at::CPUGeneratorImpl>()->random();
}

constinit const runtime::KernelChoice kDropoutChoice("dropout", &dropout_agrees);

Isa dropout_isa() { return kDropoutChoice.get().value_or(Isa::portable); }

/// What a kept element is multiplied by. torch rounds that to the input's type.
float keep_scale(double drop, at::ScalarType type) {
  const float scale = 1 / static_cast<float>(1 - drop);
  if (type == at::kBFloat16) return at::BFloat16(scale);
  return type == at::kHalf ? static_cast<float>(at::Half(scale)) : scale;
}

struct Dropout : torch::autograd::Function<Dropout> {
  struct Info {
    Isa isa;
    float scale;
    c10::DimVector strides;  ///< The bits follow the order of memory with these.
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double drop) {
    const Isa isa = dropout_isa();
    // torch draws in the order of the memory of `empty_like(input)`, which is a clone's too.
    const at::Tensor dense = input.is_non_overlapping_and_dense() ? input : input.clone();
    const at::Tensor output = new_pointwise_result(input, dense);
    const at::Tensor in_order = same_layout(dense, output) ? output : new_like(dense);
    const at::Tensor words = draw_mask(drop, input.numel());
    const float scale = keep_scale(drop, input.scalar_type());
    context->save_for_backward({words});
    SavedInfo<Info>::write(context, {isa, scale, c10::DimVector(in_order.strides())});
    apply_mask(isa, dense, words, scale, in_order);
    return in_order.is_same(output) ? output : output.copy_(in_order);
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

    if (needs_torch_ops(gradient)) return {gradient * masked(new_in_order().fill_(1)), {}};
    const bool in_order = gradient.strides() == at::IntArrayRef(info.strides);
    if (in_order) return {masked(gradient), {}};
    const at::Tensor result = masked(new_in_order().copy_(gradient));
    return {laid_out_like(result, new_pointwise_result(gradient, result)), {}};
  }
};

Routed<at::Tensor> dropout(const at::Tensor& input, double drop, bool train) {
  if (!train || drop == 0) return kNothingToDo;
  if (dispatch::current_scope()->without_dropout) return ByTorch{input, nullptr};
  if (!is_plain_float_or_half(input)) return kUnusualTensor;
  if (input.numel() == 0) return kUnusualShape;
  if (const auto obstacle = obstacle_to_drawing(drop)) return *obstacle;
  return Dropout::apply(input, drop);
}

const Route<at::_ops::dropout, &dropout, &at::compositeimplicitautograd::dropout, &changes_dropout>
    kDropout(On::cpu_and_gpus);

}  // namespace

std::optional<Declined> obstacle_to_drawing(double drop) {
  if (const bool draws = drop > 0 && drop < 1; !draws)
    return Declined{"a probability that is not between 0 and 1"};
  static const bool is_twister = runtime::passes_check([] { return torch_draws_from_twister(); });
  if (!is_twister) return Declined{"this torch draws its masks in another way"};
  if (!kDropoutChoice.get()) return kNoKernel;
  return std::nullopt;
}

at::Tensor draw_mask(double drop, int64_t size) {
  return draw_from(at::detail::getDefaultCPUGenerator(), dropout_isa(), drop, size);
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
