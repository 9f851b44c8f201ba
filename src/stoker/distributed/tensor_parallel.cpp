#include "stoker/distributed/tensor_parallel.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>

#include "stoker/dispatch/intercept.h"
#include "stoker/distributed/comm/collectives.h"

namespace stoker::distributed {
namespace {

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

bool is_one(const c10::IValue& value) { return value.toScalar().equal(1); }

}  // namespace

int64_t TensorParallel::split_dim(const at::Tensor& weight) const {
  const int64_t dim = find_(weight)->spec.dim_of(Axis::tp).value_or(0);
  return weight.dim() == 2 && weight.stride(0) < weight.stride(1) ? 1 - dim : dim;
}

at::Tensor TensorParallel::whole(const at::Tensor& tensor) const {
  return find_(tensor) ? all_gather_from_tp(tensor, split_dim(tensor), group_) : tensor;
}

std::optional<at::Tensor> TensorParallel::run(std::string_view op,
                                              std::span<c10::IValue> arguments) {
  const auto at = [&](size_t i) { return tensor_in(arguments[i]); };
  const auto is_matrix = [&](size_t i) { return find_(at(i)) && at(i).dim() == 2; };
  if (op == "aten::t" || op == "aten::numpy_T" || op == "aten::detach") return std::nullopt;
  if (op == "aten::linear" && is_matrix(1)) return linear(whole(at(0)), at(1), at(2));
  if ((op == "aten::matmul" || op == "aten::mm") && arguments.size() == 2 && is_matrix(1)) {
    return linear(whole(at(0)), at(1).t(), {});
  }
  if (op == "aten::addmm" && arguments.size() == 5 && is_matrix(2) && at(0).dim() == 1 &&
      is_one(arguments[3]) && is_one(arguments[4])) {
    return linear(whole(at(1)), at(2).t(), at(0));
  }
  if (op == "aten::embedding" && is_matrix(0)) return embedding(arguments);
  // A bias that is added by itself, to an output that was left split.
  if ((op == "aten::add" || op == "aten::add_") && find_(at(1)) && at(1).dim() == 1 &&
      !find_(at(0)) && at(0).dim() > 1 && at(0).size(-1) == at(1).size(0) && at(1).size(0) > 1) {
    return std::nullopt;
  }
  for (c10::IValue& argument : arguments) {
    dispatch::replace_tensors(argument, [&](const at::Tensor& tensor) { return whole(tensor); });
  }
  return std::nullopt;
}

at::Tensor TensorParallel::linear(at::Tensor input, const at::Tensor& weight,
                                  const at::Tensor& bias) {
  const Split* const split = find_(weight);
  if (split_dim(weight) == 1) {
    // A layer that is wider than this one's input, as fused q, k and v are, is cut up on the way.
    for (const auto& [column, width] : std::exchange(unpaired_, {})) {
      if (learnt_ && width <= weight.size(1)) learnt_->insert(column);
    }
    if (input.size(-1) != weight.size(1)) input = scatter_to_tp(input, -1, group_);
    const at::Tensor output = all_reduce_from_tp(at::linear(input, weight), group_);
    return bias.defined() ? output.add(whole(bias).to(output.scalar_type())) : output;
  }
  if (learnt_) unpaired_.emplace_back(split, weight.size(0));
  if (input.size(-1) != weight.size(1)) input = all_gather_from_tp(input, -1, group_);
  const at::Tensor own_bias =
      !bias.defined() || find_(bias) ? bias : scatter_to_tp(bias, 0, group_);
  const at::Tensor output = at::linear(copy_to_tp(input, group_), weight, own_bias);
  return paired_.contains(split) ? output : all_gather_from_tp(output, -1, group_);
}

at::Tensor TensorParallel::embedding(std::span<c10::IValue> arguments) const {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const int64_t padding = arguments[2].toInt();
  const bool by_frequency = arguments[3].toBool();
  if (split_dim(table) == 1 || by_frequency) {
    const bool by_columns = split_dim(table) == 1;
    const at::Tensor found =
        at::embedding(by_columns ? table : whole(table), ids, padding, by_frequency);
    return by_columns ? all_gather_from_tp(found, -1, group_) : found;
  }
  const int64_t rows = table.size(0);
  const int64_t first = rows * group_.rank();
  const at::Tensor own = ids.sub(first);
  // An id that is on no rank is left for the op to refuse.
  const at::Tensor is_elsewhere =
      own.lt(0)
          .logical_or(own.ge(rows))
          .logical_and(ids.ge(0).logical_and(ids.lt(rows * group_.size())));
  const at::Tensor found =
      at::embedding(table, own.masked_fill(is_elsewhere, 0),
                    padding >= first && padding < first + rows ? padding - first : -1);
  return all_reduce_from_tp(found.masked_fill(is_elsewhere.unsqueeze(-1), 0), group_);
}

void TensorParallel::forget_pairs() {
  paired_.clear();
  unpaired_.clear();
  learnt_.reset();
}

void TensorParallel::start_learning() {
  forget_pairs();
  learnt_.emplace();
}

void TensorParallel::stop_learning() {
  paired_ = std::exchange(learnt_, std::nullopt).value_or(paired_);
  unpaired_.clear();
}

}  // namespace stoker::distributed
