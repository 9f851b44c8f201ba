#include "stoker/runtime/tiles.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "stoker/kernels/gemm.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::runtime {
namespace {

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

/// Whether an fp32 matmul looks like x x^T, perhaps times a power of two. Its first row tells.
bool may_be_symmetric(const kernels::Gemm& job) {
  if (job.rows != job.columns || job.b.blocks || job.a.values.format != kernels::Format::f32 ||
      job.b.values.format != kernels::Format::f32) {
    return false;
  }
  int exponent = 0;
  for (int64_t k = 0; k < job.depth; ++k) {
    const float of_a = std::frexp(*job.a.as<float>().at(0, k), &exponent);
    const float of_b = std::frexp(*job.b.as<float>().at(k, 0), &exponent);
    if (std::abs(of_a) != std::abs(of_b)) return false;
  }
  return true;
}

}  // namespace

Isa tile_isa() { return kTileChoice.get().value_or(Isa::portable); }

Isa tile_isa_for(const kernels::Gemm& job) {
  // Split operands would sum an element and its mirror image in different orders, and programs
  // count on a covariance being symmetric.
  const Isa isa = tile_isa();
  return has_amx(isa) && may_be_symmetric(job) ? Isa::portable : isa;
}

}  // namespace stoker::runtime
