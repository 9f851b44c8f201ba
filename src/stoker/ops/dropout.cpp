// Dropout that saves one bit an element for backward, where torch saves a float.

#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty_strided.h>

#include "stoker/ops/backward.h"
#include "stoker/ops/random_bits.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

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
  const std::optional<Isa> isa = mask_isa();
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
}  // namespace stoker::ops
