#include "stoker/distributed/sequence_parallel.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "stoker/distributed/comm/collectives.h"
#include "stoker/distributed/mesh_mode.h"

namespace stoker::distributed {

Tree shard_sequence(const Tree& tree, int64_t dim) {
  MeshMode* const mode = MeshMode::current();
  if (!mode || mode->device_mesh().size(Axis::sp) == 1) return tree;
  const ProcessGroup& group = mode->device_mesh().along(Axis::sp);
  if (mode->sequence == MeshMode::Sequence::whole) mode->sequence = MeshMode::Sequence::sharded;
  return tree.map([&](const at::Tensor& tensor) {
    if (dim >= tensor.dim() || dim < -tensor.dim()) return tensor;
    TORCH_CHECK_VALUE(tensor.size(dim) % group.size() == 0, "a sequence of ", tensor.size(dim),
                      " does not split evenly over the ", group.size(),
                      " ranks of 'sp'; pad it to a multiple of that");
    return tensor.chunk(group.size(), dim)[group.rank()].contiguous();
  });
}

at::Tensor attend_across(std::span<const c10::IValue> arguments, bool is_sharded,
                         ProcessGroup& group) {
  at::Tensor queries = arguments[0].toTensor();
  at::Tensor keys = arguments[1].toTensor();
  at::Tensor values = arguments[2].toTensor();
  at::Tensor mask = arguments[3].isTensor() ? arguments[3].toTensor() : at::Tensor();
  const bool is_causal = arguments[5].toBool();
  const auto attend = [&](bool from_the_start) {
    return at::scaled_dot_product_attention(
        queries, keys, values, mask.defined() ? std::optional(mask) : std::nullopt,
        arguments[4].toDouble(), from_the_start, arguments[6].toOptional<double>(),
        arguments[7].toBool());
  };
  if (!is_sharded && queries.size(-2) % group.size() != 0) return attend(is_causal);

  const int64_t length = queries.size(-2) / (is_sharded ? 1 : group.size());
  const int64_t first = length * group.rank();
  if (is_sharded) {
    if (mask.defined() && mask.size(-1) == keys.size(-2)) {
      TORCH_CHECK_VALUE(mask.dim() < 2 || mask.size(-2) == 1, "a mask of shape ", mask.sizes(),
                        " covers only this rank's part of the sequence; pass is_causal=True, a "
                        "mask of the keys alone, or one with a column for every key");
      mask = all_gather_sequence(mask, -1, group);
    }
    keys = all_gather_sequence(keys, -2, group);
    values = all_gather_sequence(values, -2, group);
  } else {
    queries = queries.narrow(-2, first, length);
  }
  if (mask.defined() && mask.dim() > 1 && mask.size(-2) > length) {
    mask = mask.narrow(-2, first, length);
  }
  if (is_causal) {
    const int64_t seen = std::min(first + length, keys.size(-2));
    keys = keys.narrow(-2, 0, seen);
    values = values.narrow(-2, 0, seen);
    const at::Tensor visible =
        at::ones({length, seen}, keys.options().dtype(at::kBool)).tril(first);
    if (mask.defined() && mask.size(-1) > seen) mask = mask.narrow(-1, 0, seen);
    mask = !mask.defined()                   ? visible
           : mask.scalar_type() == at::kBool ? mask.logical_and(visible)
                                             : mask.where(visible, -INFINITY);
  }
  const at::Tensor output = attend(false);
  return is_sharded ? output : all_gather_sequence(output, -2, group);
}

}  // namespace stoker::distributed
