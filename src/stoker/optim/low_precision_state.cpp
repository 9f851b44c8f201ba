#include "stoker/optim/low_precision_state.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include "stoker/core/tensors.h"
#include "stoker/kernels/job.h"
#include "stoker/kernels/low_precision_state.h"

namespace stoker::optim {
namespace {

using kernels::kPackedBlock;
using kernels::kPackedShift;

/// The bits of the magnitudes, with `bits` bits of noise added.
at::Tensor noisy_bits(const at::Tensor& magnitudes, uint32_t key, int bits) {
  constexpr int64_t kWord = 0xffffffff;
  const at::Tensor x = at::arange(magnitudes.numel(), magnitudes.options().dtype(at::kLong));
  x.bitwise_xor_(int64_t{key}).bitwise_and_(kWord);
  x.bitwise_xor_(x.bitwise_right_shift(16)).mul_(kernels::kFirstNoiseFactor).bitwise_and_(kWord);
  x.bitwise_xor_(x.bitwise_right_shift(15)).mul_(kernels::kSecondNoiseFactor).bitwise_and_(kWord);
  return magnitudes.view(at::kInt) +
         x.bitwise_right_shift_(32 - bits).to(at::kInt).view(magnitudes.sizes());
}

}  // namespace

at::Tensor pack(const at::Tensor& values, bool is_signed, uint32_t key) {
  const int64_t padding = kernels::round_up(values.numel(), kPackedBlock) - values.numel();
  const at::Tensor blocks =
      at::constant_pad_nd(values.flatten(), {0, padding}).view({-1, kPackedBlock});
  const at::Tensor sizes = blocks.abs();
  const at::Tensor tops = sizes.view(at::kInt).amax(1, /*keepdim=*/true);
  const at::Tensor bases =
      (tops.bitwise_right_shift(kPackedShift) + 1 - (is_signed ? 127 : 255)).clamp_min_(0);
  const at::Tensor codes =
      (noisy_bits(sizes, key, kPackedShift).bitwise_right_shift_(kPackedShift) - bases)
          .clamp_min_(0);
  if (is_signed) codes.add_(blocks.signbit(), 128);
  return at::cat({codes.to(at::kByte), bases.to(at::kShort).view(at::kByte)}, 1);
}

at::Tensor unpack(const at::Tensor& packed, bool is_signed, at::IntArrayRef shape) {
  const at::Tensor codes = packed.narrow(1, 0, kPackedBlock).to(at::kInt);
  const at::Tensor bases = packed.narrow(1, kPackedBlock, 2).contiguous().view(at::kShort);
  const at::Tensor sizes = is_signed ? codes.bitwise_and(127) : codes;
  at::Tensor values = (sizes + bases).bitwise_left_shift_(kPackedShift).view(at::kFloat);
  if (is_signed) values = at::where(codes > 127, -values, values).masked_fill_(sizes == 0, 0);
  return values.flatten().narrow(0, 0, c10::multiply_integers(shape)).view(shape);
}

void store_rounded(const at::Tensor& target, const at::Tensor& values, uint32_t key) {
  if (!is_half(target)) return void(target.copy_(values));
  const bool is_fp16 = target.scalar_type() == at::kHalf;
  const int dropped = is_fp16 ? 13 : 16;
  // fp16's subnormals have the spacing of its smallest normal numbers, so are moved there.
  const double smallest = is_fp16 ? 0x1p-14 : 0;
  const at::Tensor sizes = values.to(at::kFloat).abs();
  const at::Tensor shift = (sizes < smallest).to(at::kFloat).mul_(smallest);
  const at::Tensor rounded = noisy_bits(sizes + shift, key, dropped).bitwise_and_(-(1 << dropped));
  target.copy_(
      at::where(sizes.isnan(), sizes, (rounded.view(at::kFloat) - shift).copysign_(values)));
}

}  // namespace stoker::optim
