#include "stoker/runtime/tiles.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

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
  return nearly_equal(c, (widened(a).unsqueeze(2) * widened(b)).sum(1));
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

}  // namespace

Isa tile_isa() { return kTileChoice.get().value_or(Isa::portable); }

}  // namespace stoker::runtime
