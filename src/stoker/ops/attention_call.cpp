#include "stoker/ops/attention_call.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <limits>

#include "stoker/core/tensors.h"
#include "stoker/kernels/attention.h"
#include "stoker/ops/random_bits.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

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
          .kept = call.settings.kept,
          .keep_scale = call.settings.keep_scale};
}

/// Saved-tensor hooks may hand a tensor back in another layout.
AttentionCall in_kernel_layout(AttentionCall call) {
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v, &call.mask.visible, &call.mask.bias}) {
    if (tensor->defined()) *tensor = with_contiguous_rows(*tensor);
  }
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
  if (settings.keep_scale != 0) {
    keep = at::ones({k.size(0), k.size(1), divide_up(queries, kQueryBlock), k.size(2), kQueryBlock},
                    at::kFloat);
    keep = apply_mask(isa, keep, draw_mask(isa, settings.kept, keep.numel()), settings.keep_scale);
    keep = unblocked(keep, queries);
  }
  return {at::_safe_softmax(scores, -1), keep};
}

bool attention_agrees(Isa isa) {
  using runtime::nearly_equal;
  using runtime::sample;
  const AttentionCall call{sample({1, 1, 19, 5}),
                           sample({1, 1, 21, 5}, 1),
                           sample({1, 1, 21, 7}, 2),
                           AttentionMask::from(isa, sample({1, 1, 19, 21}, 3)),
                           {.scale = 2, .causal = true, .kept = {5, 0xc00000}, .keep_scale = 1.25}};
  const at::Tensor upstream = sample({1, 1, 19, 7}, 4);
  const at::Tensor output = at::empty_like(upstream);
  const at::Tensor normalisers = call.forward(isa, output);
  const auto [weights, keep] = whole_weights(isa, call, call.k);
  return nearly_equal(output, (weights * keep).matmul(call.v)) &&
         std::ranges::equal(call.backward(isa, upstream, output, normalisers, true),
                            call.backward_by_torch(isa, upstream), nearly_equal);
}

constinit const runtime::KernelChoice kAttentionChoice("attention", &attention_agrees, Isa::avx2);

}  // namespace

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

std::optional<Isa> attention_isa() { return kAttentionChoice.get(); }

}  // namespace stoker::ops
