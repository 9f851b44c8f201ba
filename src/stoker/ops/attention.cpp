#include "stoker/kernels/attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "stoker/ops/attention_call.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/random_bits.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/tiles.h"

namespace stoker::ops {
namespace {

struct Attention : torch::autograd::Function<Attention> {
  struct Info {
    Isa isa;
    AttentionSettings settings;
    std::optional<at::ScalarType> learned_bias_type;
  };

  /// `learned_bias` is what `mask` was read from, if that needs a gradient.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const Optional& learned_bias,
                            const AttentionMask& mask, const Info& info, bool in_layout_of_q) {
    at::Tensor output = in_layout_of_q ? at::empty_like(q) : at::Tensor();
    if (!output.defined() || output.stride(3) != 1) {
      output = q.new_empty({q.size(0), q.size(1), q.size(2), v.size(3)});
    }
    const AttentionCall call{q, k, v, mask, info.settings};
    const at::Tensor normalisers = call.forward(info.isa, output);
    if (q.requires_grad() || k.requires_grad() || v.requires_grad() || learned_bias) {
      // A second derivative needs a learned bias even while it is all zero.
      const at::Tensor bias = learned_bias && !mask.bias.defined()
                                  ? at::zeros({}, at::kFloat).expand(learned_bias->sizes())
                                  : mask.bias;
      context->save_for_backward({q, k, v, mask.visible, bias, snapshot(output), normalisers});
      SavedInfo<Info>::write(context, info);
    }
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& upstream = gradients[0];
    const bool by_torch = needs_torch_ops(upstream);
    // Saved-tensor hooks may hand a tensor back in another type.
    const at::ScalarType type = by_torch ? at::kFloat : upstream.scalar_type();
    AttentionCall call{saved[0].to(type),
                       saved[1].to(type),
                       saved[2].to(type),
                       {saved[3], saved[4]},
                       info.settings};
    if (by_torch && info.learned_bias_type) {
      call.mask.bias = widened(as_input(saved[4].to(*info.learned_bias_type), 3));
    }
    const bool wants_bias = info.learned_bias_type && context->needs_input_grad(3);
    const auto [dq, dk, dv, dbias] = by_torch ? call.backward_by_torch(info.isa, widened(upstream))
                                              : call.backward(info.isa, upstream, saved[5].to(type),
                                                              saved[6].contiguous(), wants_bias);
    return {dq, dk, dv, wants_bias ? dbias : at::Tensor(), {}, {}, {}};
  }
};

bool shapes_fit(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, bool grouped) {
  return q.dim() == 4 && k.dim() == 4 && v.dim() == 4 && q.numel() > 0 && v.numel() > 0 &&
         q.size(0) == k.size(0) && k.sizes().slice(0, 3) == v.sizes().slice(0, 3) &&
         q.size(3) == k.size(3) && std::max(k.size(3), v.size(3)) <= kernels::kMaxHeadSize &&
         (grouped ? q.size(1) % k.size(1) == 0 : q.size(1) == k.size(1));
}

bool is_finite(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  const auto type = tensor.scalar_type() == at::kHalf ? at::kFloat : tensor.scalar_type();
  return std::isfinite(tensor.sum(type).item<float>());
}

Routed<at::Tensor> attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const at::Tensor& mask, double drop, bool causal,
                          std::optional<double> scale, bool grouped) {
  if (!plain_and_alike(q, k, v)) return kUnusualTensor;
  const bool is_learned = mask.defined() && mask.requires_grad();
  // With dropout or a learned bias, torch would store all the scores.
  const bool torch_would_fuse = drop == 0 && !is_learned;
  if (!shapes_fit(q, k, v, grouped)) return kUnusualShape;
  if (q.size(2) < 4) return Declined{"fewer than 4 queries"};
  if (!at::globalContext().userEnabledFlashSDP()) return Declined{"sdpa_kernel chose another"};
  if (drop != 0 && !can_drop_with(drop)) return Declined{"a probability next to 0 or 1"};
  const std::array<int64_t, 4> scores{q.size(0), q.size(1), q.size(2), k.size(2)};
  if (mask.defined()) {
    if (causal || !is_plain_cpu(mask) || mask.dim() < 2 ||
        (mask.scalar_type() != at::kBool && mask.scalar_type() != at::kFloat &&
         mask.dtype() != q.dtype()) ||
        !at::is_expandable_to(mask.sizes(), scores)) {
      return Declined{"an unusual mask"};
    }
    // The kernel skips what the mask hides, whereas torch lets a NaN there through.
    if (!is_finite(q) || !is_finite(k) || !is_finite(v)) return Declined{"a value is not finite"};
  }
  const std::optional<Isa> isa = attention_isa();
  if (!isa) return kNoKernel;

  AttentionSettings settings{scale.value_or(1 / std::sqrt(q.size(3))), causal};
  settings.features = runtime::tile_isa();
  if (drop != 0) {
    settings.kept = next_mask(drop);
    settings.keep_scale = static_cast<float>(1 / (1 - drop));
  }
  // The output has the layout that torch would give it, on which a later `.view` may rely.
  const bool in_layout_of_q = torch_would_fuse && q.size(3) == v.size(3) && q.stride(3) == 1 &&
                              k.stride(3) == 1 && v.stride(3) == 1 &&
                              (!mask.defined() || mask.dim() != 3);
  Attention::Info info{*isa, settings};
  std::optional<at::Tensor> learned_bias;
  if (is_learned) {
    learned_bias = mask.expand(scores);
    info.learned_bias_type = mask.scalar_type();
  }
  return Attention::apply(
      q, k, v, learned_bias,
      mask.defined() ? AttentionMask::from(*isa, mask.expand(scores)) : AttentionMask{}, info,
      in_layout_of_q);
}

Routed<at::Tensor> attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const Optional& mask, double drop, bool causal,
                             std::optional<double> scale, bool grouped) {
  const dispatch::ScopeSettings& scope = *dispatch::current_scope();
  if (drop != 0 && scope.without_dropout) {
    const at::Tensor output =
        at::scaled_dot_product_attention(q, k, v, mask, 0, causal, scale, grouped);
    return ByTorch{output.contiguous(), nullptr};  // That call was counted.
  }
  if (!scope.kernels) return kNothingToDo;
  return attend(q, k, v, or_undefined(mask), drop, causal, scale, grouped);
}

void watched_attention(const at::Tensor& q, const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                       const Optional& /*mask*/, double drop, bool /*causal*/,
                       std::optional<double> /*scale*/, bool /*grouped*/) {
  if (can_drop_with(drop)) note_torchs_mask(q);
}

const Route<at::_ops::scaled_dot_product_attention, &attention,
            &at::compositeimplicitautograd::scaled_dot_product_attention, &changes_dropout,
            &watched_attention>
    kAttention(On::cpu_and_gpus);

}  // namespace
}  // namespace stoker::ops
