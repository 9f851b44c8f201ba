// Means over the pixels of each channel, and images times a gate for each channel: a classifier's
// last pooling, and squeeze-and-excite. Their derivatives meet at the same input, and are added
// there in one pass.

#include <ATen/TensorOperators.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/sum.h>

#include "stoker/dispatch/intercept.h"
#include "stoker/kernels/channelwise.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

kernels::ChannelShape by_sample(at::IntArrayRef sizes) {
  return {sizes[0], sizes[2] * sizes[3], sizes[1]};
}

c10::DimVector of_one_pixel(at::IntArrayRef sizes) { return {sizes[0], sizes[1], 1, 1}; }

/// The totals times `scale`, as an fp32 tensor that has these sizes.
at::Tensor totals_of(Isa isa, const kernels::ChannelShape& shape, const at::Tensor& x,
                     const at::Tensor& factor, double scale, at::IntArrayRef sizes) {
  std::vector<double> totals(shape.samples * shape.channels);
  kernels::run(isa, kernels::ChannelTotals{shape, array_of(x), array_of(factor), totals.data()});
  at::Tensor result = new_floats(sizes);
  std::ranges::transform(totals, mutable_floats(result),
                         [=](double total) { return static_cast<float>(total * scale); });
  return result;
}

/// images gates + offsets. The offsets may be absent.
struct GatedImages final : Recipe {
  GatedImages(Isa isa, at::Tensor images, at::Tensor gates, at::Tensor offsets = {})
      : isa(isa), images(std::move(images)), gates(std::move(gates)), offsets(std::move(offsets)) {}

  void write(const at::Tensor& memory) const override {
    kernels::run(isa,
                 kernels::ChannelGate{by_sample(images.sizes()), array_of(images), array_of(gates),
                                      array_of(offsets), mutable_array_of(memory)});
  }

  Isa isa;
  at::Tensor images, gates, offsets;
};

/// The same value in every pixel of a channel.
struct Broadcast final : Recipe {
  explicit Broadcast(at::Tensor values) : values(std::move(values)) {}

  void write(const at::Tensor& memory) const override { memory.copy_(values); }

  at::Tensor values;
};

bool channel_gate_agrees(Isa isa) {
  using runtime::nearly_equal;
  const at::Tensor x = runtime::sample({3, 19, 3, 3}).contiguous(kChannelsLast);
  const at::Tensor gates = runtime::sample({3, 19, 1, 1}, 1);
  const kernels::ChannelShape shape = by_sample(x.sizes());
  return nearly_equal(written(GatedImages(isa, x, gates, gates), x), x * gates + gates) &&
         nearly_equal(totals_of(isa, shape, x, {}, 1, {3, 19}), x.sum({2, 3})) &&
         nearly_equal(totals_of(isa, shape, x, x, 1, {3, 19}), (x * x).sum({2, 3}));
}

constinit const runtime::KernelChoice kChannelGateChoice("channel gate", &channel_gate_agrees,
                                                         Isa::avx2);

bool are_pixels(at::IntArrayRef dims) {
  const auto has = [&](int64_t dim) {
    return std::ranges::any_of(dims, [&](int64_t each) { return each == dim || each == dim - 4; });
  };
  return dims.size() == 2 && has(2) && has(3);
}

bool has_channels(const at::Tensor& x) {
  return is_plain_float_or_half(x) && x.dim() == 4 && x.numel() > 0 && x.size(1) >= 8;
}

/// Contiguous images too, so that a result rounds alike whether or not someone has read them.
template <bool IsMean>
Routed<at::Tensor> pool_pixels(const at::Tensor& x, at::OptionalIntArrayRef dims, bool keeps_dims,
                               std::optional<at::ScalarType> type) {
  if (!dims || !are_pixels(*dims) || type || !dispatch::current_scope()->channels_last ||
      !has_channels(x) || !(x.is_contiguous() || x.is_contiguous(kChannelsLast))) {
    return kNothingToDo;
  }
  const std::optional<Isa> isa = kChannelGateChoice.get();
  if (!isa) return kNoKernel;
  const kernels::ChannelShape shape = by_sample(x.sizes());
  return totals_of(*isa, shape, in_format(x, kChannelsLast), {},
                   IsMean ? 1 / static_cast<double>(shape.rows) : 1,
                   keeps_dims ? of_one_pixel(x.sizes()) : c10::DimVector{x.size(0), x.size(1)})
      .to(x.scalar_type());
}

/// torch's derivative is contiguous, and so is slow to add to a channels-last one.
struct PixelMean : torch::autograd::Function<PixelMean> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, bool keeps_dims) {
    SavedInfo<c10::DimVector>::write(context, c10::DimVector(x.sizes()));
    const dispatch::NoInterceptGuard inside;
    return at::mean(undisguised(x), {2, 3}, keeps_dims);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::DimVector& sizes = SavedInfo<c10::DimVector>::read(context);
    const int64_t pixels = by_sample(sizes).rows;
    const at::Tensor gradient = gradients[0].reshape(of_one_pixel(sizes));
    if (needs_torch_ops(gradient) || dispatch::is_under_mode())
      return {gradient.expand(sizes) / pixels, {}};
    const auto recipe = std::make_shared<Broadcast>((gradient / pixels).contiguous());
    return {unwritten(sizes, gradient.scalar_type(), recipe), {}};
  }
};

/// Saves what torch's `mul` does and in the same order, so that a checkpoint may use either.
struct GateImages : torch::autograd::Function<GateImages> {
  struct Info {
    Isa isa;
    int images;  ///< Which of the two factors they are.
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& first,
                            const at::Tensor& second, Info info) {
    context->save_for_backward({second, first});
    SavedInfo<Info>::write(context, info);
    const at::Tensor& images = info.images == 0 ? first : second;
    return written(GatedImages(info.isa, images, info.images == 0 ? second : first), images);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto [isa, index] = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    if (needs_torch_ops(gradients[0]) || dispatch::is_under_mode()) {
      return {gradients[0] * saved[0], gradients[0] * saved[1], {}};
    }
    const dispatch::NoInterceptGuard inside;
    const at::Tensor upstream = in_format(undisguised(gradients[0]), kChannelsLast);
    const at::Tensor images = in_format(undisguised(saved[1 - index]), kChannelsLast);
    variable_list results(3);
    results[1 - index] =
        totals_of(isa, by_sample(images.sizes()), upstream, images, 1, of_one_pixel(images.sizes()))
            .to(images.scalar_type());
    results[index] =
        unwritten(images.sizes(), images.scalar_type(),
                  std::make_shared<GatedImages>(isa, ingredient(upstream),
                                                saved[index].clone(at::MemoryFormat::Contiguous)));
    return results;
  }
};

bool take_mean(const BoxedOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const at::Tensor& x = arguments[0].toTensor();
  return arguments.size() == 4 && is_disguised(x) && has_channels(x) && arguments[1].isIntList() &&
         are_pixels(arguments[1].toDimVector()) && arguments[3].isNone() &&
         op.set_results(PixelMean::apply(x, arguments[2].toBool()));
}

bool pool_to_one_pixel(const BoxedOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const at::Tensor& x = arguments[0].toTensor();
  return is_disguised(x) && has_channels(x) && arguments[1].isIntList() &&
         arguments[1].toDimVector() == c10::DimVector{1, 1} &&
         op.set_results(PixelMean::apply(x, /*keeps_dims=*/true));
}

bool gate_images(const BoxedOp& op) {
  if (op.schema().overload_name() != "Tensor" || !c10::GradMode::is_enabled()) return false;
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const int index = is_disguised(arguments[0].toTensor()) ? 0 : 1;
  const at::Tensor& images = arguments[index].toTensor();
  const at::Tensor& gates = arguments[1 - index].toTensor();
  if (!is_disguised(images) || !has_channels(images) || !plain_and_alike(images, gates) ||
      gates.sizes() != at::IntArrayRef(of_one_pixel(images.sizes())) || !gates.is_contiguous() ||
      !images.requires_grad() || !gates.requires_grad()) {
    return false;
  }
  const std::optional<Isa> isa = kChannelGateChoice.get();
  if (!isa) return false;
  const dispatch::NoInterceptGuard inside;
  const at::Tensor stored = undisguised(images);
  if (!stored.is_contiguous(kChannelsLast)) return false;
  return op.set_results(disguised(GateImages::apply(
      index == 0 ? stored : gates, index == 0 ? gates : stored, GateImages::Info{*isa, index})));
}

/// As autograd does with the gradients of a squeeze-and-excite block's input.
bool add_mean_to_gate(const BoxedOp& op) {
  if (op.schema().overload_name() != "Tensor" || c10::GradMode::is_enabled()) return false;
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const auto gated = recipe_as<GatedImages>(arguments[0].toTensor());
  const auto mean = recipe_as<Broadcast>(arguments[1].toTensor());
  if (!gated || !mean || !arguments[2].toScalar().equal(1) ||
      arguments[0].toTensor().sizes() != arguments[1].toTensor().sizes() ||
      mean->values.dtype() != gated->images.dtype()) {
    return false;
  }
  const GatedImages sum(gated->isa, gated->images, gated->gates, mean->values);
  return op.set_results(disguised(written(sum, sum.images)));
}

const Route<at::_ops::mean_dim, &pool_pixels<true>> kMeanOfPixels;
const Route<at::_ops::sum_dim_IntList, &pool_pixels<false>> kSumOfPixels;
const Shortcut kPixelMean({"mean"}, &take_mean);
const Shortcut kGlobalPooling({"adaptive_avg_pool2d"}, &pool_to_one_pixel);
const Shortcut kChannelGate({"mul"}, &gate_images, "channel_gate");
const Shortcut kGateAndMean({"add"}, &add_mean_to_gate);

}  // namespace

at::Tensor sum_over_pixels(const at::Tensor& images) {
  const std::optional<Isa> isa = kChannelGateChoice.get();
  const int64_t channels = images.size(1);
  return isa ? totals_of(*isa, {1, images.numel() / channels, channels}, images, {}, 1, {channels})
             : images.sum({0, 2, 3}, false, at::kFloat);
}

}  // namespace stoker::ops
