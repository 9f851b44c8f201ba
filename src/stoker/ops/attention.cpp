#include "stoker/kernels/attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "stoker/core/tensors.h"
#include "stoker/hardware/cpu.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/dropout.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

/// Masks, as the kernel takes them. Any of the tensors may be undefined.
struct AttentionMask {
  /// Reads a bool or additive mask that has been expanded to samples x heads x queries x keys.
  static AttentionMask from(Isa isa, const at::Tensor& mask);

  at::Tensor visible;  ///< Samples x heads x query blocks x keys, a bit for each query.
  at::Tensor bias;     ///< The mask itself, if it does more than hide keys.
  at::Tensor kept;     ///< Dropout's, a bit for each score.
};

struct AttentionSettings {
  double scale = 1;
  bool causal = false;
  float keep_scale = 1;
  Isa features = Isa::portable;  ///< Those that may multiply.
};

/// Attention without autograd. q, k and v are samples x heads x positions x size, and have the type
/// of their output and gradients.
struct AttentionCall {
  at::Tensor q, k, v;
  AttentionMask mask;
  AttentionSettings settings;

  /// Fills `output`, and returns the normalisers that `backward` needs.
  at::Tensor forward(Isa isa, const at::Tensor& output) const;

  /// The gradients of q, k, v and, if it is wanted, of the bias as it is expanded.
  std::array<at::Tensor, 4> backward(Isa isa, const at::Tensor& gradient, const at::Tensor& output,
                                     const at::Tensor& normalisers, bool wants_bias) const;

  /// The same gradients, from torch's differentiable ops. All must be fp32.
  std::array<at::Tensor, 4> backward_by_torch(Isa isa, const at::Tensor& gradient) const;
};

using kernels::divide_up;
using kernels::HeadsOf;
using kernels::kQueryBlock;

constexpr float kHidden = -std::numeric_limits<float>::infinity();

template <class Element>
HeadsOf<Element> heads_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  Element* data = nullptr;
  if constexpr (std::is_const_v<Element>) {
    data = static_cast<Element*>(tensor.const_data_ptr());
  } else {
    data = static_cast<Element*>(tensor.mutable_data_ptr());
  }
  return {{data, tensor.stride(2), tensor.size(3) == 1 ? 1 : tensor.stride(3)},
          tensor.stride(0),
          tensor.stride(1)};
}

kernels::ValueHeads<const void> values_of(const at::Tensor& tensor) {
  return {{runtime::array_of(tensor), tensor.stride(2)}, tensor.stride(0), tensor.stride(1)};
}

kernels::ValueHeads<void> mutable_values_of(const at::Tensor& tensor) {
  return {
      {runtime::mutable_array_of(tensor), tensor.stride(2)}, tensor.stride(0), tensor.stride(1)};
}

at::Tensor with_contiguous_rows(const at::Tensor& tensor) {
  return tensor.stride(3) == 1 ? tensor : tensor.contiguous();
}

/// Cuts the leading dimensions that were only expanded down to one entry.
at::Tensor without_repeats(at::Tensor mask) {
  for (const int64_t dim : {0, 1, 2}) {
    if (mask.stride(dim) == 0) mask = mask.narrow(dim, 0, 1);
  }
  return mask;
}

kernels::AttentionInput input_of(const AttentionCall& call) {
  const at::Tensor& kept = call.mask.kept;
  return {.samples = call.q.size(0),
          .heads = call.q.size(1),
          .heads_per_key_head = call.q.size(1) / call.k.size(1),
          .queries = call.q.size(2),
          .keys = call.k.size(2),
          .key_size = call.k.size(3),
          .value_size = call.v.size(3),
          .q = values_of(call.q),
          .k = values_of(call.k),
          .v = values_of(call.v),
          .scale = static_cast<float>(call.settings.scale),
          .features = call.settings.features,
          .causal = call.settings.causal,
          .visible = heads_of<const uint64_t>(call.mask.visible),
          .bias = heads_of<const float>(call.mask.bias),
          .kept = kept.defined() ? static_cast<const uint32_t*>(kept.const_data_ptr()) : nullptr,
          .keep_scale = call.settings.keep_scale};
}

/// Saved-tensor hooks may hand a tensor back in another layout.
AttentionCall in_kernel_layout(AttentionCall call) {
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v, &call.mask.visible, &call.mask.bias}) {
    if (tensor->defined()) *tensor = with_contiguous_rows(*tensor);
  }
  if (call.mask.kept.defined()) call.mask.kept = call.mask.kept.contiguous();
  return call;
}

at::Tensor new_gradient_of(const at::Tensor& tensor) {
  at::Tensor like = at::empty_like(tensor);
  return like.stride(3) == 1 ? like : at::empty(tensor.sizes(), tensor.options());
}

/// Turns ... x query blocks x keys x 64 into ... x queries x keys.
at::Tensor unblocked(const at::Tensor& blocked, int64_t queries) {
  return blocked.transpose(3, 4).flatten(2, 3).narrow(2, 0, queries);
}

/// The softmax and the dropout factors, as whole matrices.
std::pair<at::Tensor, at::Tensor> whole_weights(Isa isa, const AttentionCall& call,
                                                const at::Tensor& k) {
  const AttentionSettings& settings = call.settings;
  const int64_t queries = call.q.size(2);
  at::Tensor scores = call.q.matmul(k.mT()) * settings.scale;
  if (call.mask.bias.defined()) scores = scores + call.mask.bias;
  if (call.mask.visible.defined()) {
    const at::Tensor bits =
        call.mask.visible.unsqueeze(4).bitwise_right_shift(at::arange(kQueryBlock, at::kLong));
    scores = scores.masked_fill(unblocked(bits.bitwise_and(1) == 0, queries), kHidden);
  }
  if (settings.causal) {
    scores = scores.masked_fill(at::ones({queries, k.size(2)}, at::kBool).triu(1), kHidden);
  }
  at::Tensor keep = at::ones({}, at::kFloat);
  if (call.mask.kept.defined()) {
    keep = apply_mask(isa, at::ones(scores.sizes(), at::kFloat), call.mask.kept.contiguous(),
                      settings.keep_scale);
  }
  return {at::_safe_softmax(scores, -1), keep};
}

bool attention_agrees(Isa isa) {
  using runtime::nearly_equal;
  using runtime::sample;
  AttentionMask mask = AttentionMask::from(isa, sample({1, 1, 19, 21}, 3));
  mask.kept = sample({divide_up(19 * 21, 32)}).view(at::kInt);  // Any bits serve.
  const AttentionCall call{sample({1, 1, 19, 5}),
                           sample({1, 1, 21, 5}, 1),
                           sample({1, 1, 21, 7}, 2),
                           mask,
                           {.scale = 2, .causal = true, .keep_scale = 1.25}};
  const at::Tensor upstream = sample({1, 1, 19, 7}, 4);
  const at::Tensor output = at::empty_like(upstream);
  const at::Tensor normalisers = call.forward(isa, output);
  const auto [weights, keep] = whole_weights(isa, call, call.k);
  return nearly_equal(output, (weights * keep).matmul(call.v)) &&
         std::ranges::equal(call.backward(isa, upstream, output, normalisers, true),
                            call.backward_by_torch(isa, upstream), nearly_equal);
}

constinit const runtime::KernelChoice kAttentionChoice("attention", &attention_agrees, Isa::avx2);

AttentionMask AttentionMask::from(Isa isa, const at::Tensor& mask) {
  const at::Tensor distinct = widened(without_repeats(mask.detach())).contiguous();
  const at::Tensor words = at::empty(
      {distinct.size(0), distinct.size(1), divide_up(distinct.size(2), kQueryBlock), mask.size(3)},
      at::kLong);
  const bool is_bool = mask.scalar_type() == at::kBool;
  bool has_bias = false;
  kernels::run(
      isa, kernels::ReadMask{
               .matrices = distinct.size(0) * distinct.size(1),
               .queries = distinct.size(2),
               .keys = distinct.size(3),
               .flags = is_bool ? static_cast<const uint8_t*>(distinct.const_data_ptr()) : nullptr,
               .bias = is_bool ? nullptr : floats(distinct),
               .visible = static_cast<uint64_t*>(words.mutable_data_ptr()),
               .has_bias = &has_bias});
  return {words.expand({mask.size(0), mask.size(1), divide_up(mask.size(2), kQueryBlock), -1}),
          has_bias ? distinct.expand(mask.sizes()) : at::Tensor()};
}

at::Tensor AttentionCall::forward(Isa isa, const at::Tensor& output) const {
  const AttentionCall call = in_kernel_layout(*this);
  at::Tensor normalisers = at::empty(
      {q.size(0), q.size(1), divide_up(q.size(2), kQueryBlock), kernels::kNormalisersPerBlock},
      at::kFloat);
  kernels::run(isa, kernels::Attention{input_of(call), mutable_values_of(output),
                                       mutable_floats(normalisers)});
  return normalisers;
}

std::array<at::Tensor, 4> AttentionCall::backward(Isa isa, const at::Tensor& gradient,
                                                  const at::Tensor& output,
                                                  const at::Tensor& normalisers,
                                                  bool wants_bias) const {
  const AttentionCall call = in_kernel_layout(*this);
  const at::Tensor result = with_contiguous_rows(output);
  const at::Tensor upstream = with_contiguous_rows(gradient);
  std::array gradients{new_gradient_of(q), new_gradient_of(k), new_gradient_of(v),
                       wants_bias
                           ? at::empty({q.size(0), q.size(1), q.size(2), k.size(2)}, at::kFloat)
                           : at::Tensor()};
  kernels::run(isa, kernels::AttentionBackward{
                        input_of(call), values_of(result), values_of(upstream), floats(normalisers),
                        mutable_values_of(gradients[0]), mutable_values_of(gradients[1]),
                        mutable_values_of(gradients[2]), heads_of<float>(gradients[3])});
  return gradients;
}

std::array<at::Tensor, 4> AttentionCall::backward_by_torch(Isa isa,
                                                           const at::Tensor& gradient) const {
  const int64_t group = q.size(1) / k.size(1);
  const auto over_group = [&](const at::Tensor& per_head) {
    return per_head.reshape({k.size(0), k.size(1), group, k.size(2), per_head.size(3)}).sum(2);
  };
  const at::Tensor keys = k.repeat_interleave(group, 1);
  const auto [weights, keep] = whole_weights(isa, *this, keys);
  const at::Tensor dp = gradient.matmul(v.repeat_interleave(group, 1).mT()) * keep;
  const at::Tensor ds = weights * (dp - (weights * dp).sum(3, /*keepdim=*/true));
  return {ds.matmul(keys) * settings.scale, over_group(ds.mT().matmul(q)) * settings.scale,
          over_group((weights * keep).mT().matmul(gradient)), ds};
}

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
      context->save_for_backward(
          {q, k, v, mask.visible, bias, snapshot(output), normalisers, mask.kept});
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
                       {saved[3], saved[4], saved[7]},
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
  if (const auto obstacle = drop == 0 ? std::nullopt : obstacle_to_drawing(drop)) return *obstacle;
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
  const std::optional<Isa> isa = kAttentionChoice.get();
  if (!isa) return kNoKernel;

  AttentionSettings settings{scale.value_or(1 / std::sqrt(q.size(3))), causal};
  settings.features = runtime::tile_isa();
  AttentionMask masks =
      mask.defined() ? AttentionMask::from(*isa, mask.expand(scores)) : AttentionMask{};
  if (drop != 0) {
    masks.kept = draw_mask(drop, c10::multiply_integers(scores));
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
  return Attention::apply(q, k, v, learned_bias, masks, info, in_layout_of_q);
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

const Route<at::_ops::scaled_dot_product_attention, &attention,
            &at::compositeimplicitautograd::scaled_dot_product_attention, &changes_dropout>
    kAttention(On::cpu_and_gpus);

}  // namespace
}  // namespace stoker::ops
