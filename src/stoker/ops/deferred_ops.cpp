// What an op does when it meets deferred logits. Views, copies, a bias and log_softmax stay
// deferred, and a loss is made without them. Before any other op, they are stored.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/add.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

#include "stoker/dispatch/intercept.h"
#include "stoker/ops/deferred.h"
#include "stoker/ops/head_loss.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

/// A call whose first argument is deferred logits.
struct CallOnLogits {
  bool is_beside_logits(const at::Tensor& tensor) const {
    return (is_plain_cpu(tensor) || runtime::is_plain_gpu(tensor)) &&
           !dispatch::is_intercepted(tensor) && tensor.device() == logits.device() &&
           !dispatch::has_tangent(tensor);
  }

  const dispatch::BoxedOp& op;
  c10::ArrayRef<c10::IValue> arguments;
  const at::Tensor& logits;
  LogitMap& map;
};

/// Each of these gives the op's result, or an undefined tensor if the logits must be stored.
using RuleForLogits = at::Tensor (*)(const CallOnLogits&);

at::Tensor view_of_logits(const CallOnLogits& call) {
  return dispatch::deferred_view(call.logits, [&] { return call.op.result(); });
}

/// The ops that it is made of come here in their turn.
at::Tensor composite_on_logits(const CallOnLogits& call) { return call.op.result_of_composite(); }

using MakeMember = decltype(DeferredGroup::PendingOp::run);

/// A new member of the group, with no history.
at::Tensor member_from(const CallOnLogits& call, at::ScalarType type, at::IntArrayRef strides,
                       MakeMember make) {
  const at::Tensor& source = call.logits;
  // The loss does not round the logits a second time.
  if (type != source.scalar_type() && type != at::kFloat) return {};
  std::optional<LogitMap> map = call.map.of_copy(source, strides);
  if (!map) return {};
  const at::Tensor memory = unfilled(source.sizes(), strides, source.options().dtype(type));
  call.map.group->add({memory, as_unfilled(source), std::move(make)});
  return deferred(memory, std::move(*map));
}

/// `result` has just been given a history that leads to the logits'.
at::Tensor following(bool is_known, at::Tensor result) {
  if (is_known) note_history(result);
  return result;
}

at::Tensor copy_of_logits(const CallOnLogits& call, at::ScalarType type,
                          const c10::IValue& given_format) {
  const at::Tensor& source = call.logits;
  const at::MemoryFormat format =
      given_format.toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  c10::DimVector strides(source.strides());
  if (format == at::MemoryFormat::Contiguous) {
    strides = c10::contiguous_strides(source.sizes());
  } else if (format != at::MemoryFormat::Preserve) {
    return {};
  } else if (!source.is_non_overlapping_and_dense()) {
    strides = c10::DimVector(at::infer_dense_strides(source.sizes(), source.strides()));
  }
  const at::Tensor copy = member_from(
      call, type, strides, [](at::Tensor& result, const at::Tensor& from) { result.copy_(from); });
  if (!copy.defined()) return {};
  return following(has_known_history(source), with_copy_history(copy, source));
}

at::Tensor clone_of_logits(const CallOnLogits& call) {
  return copy_of_logits(call, call.logits.scalar_type(), call.arguments[1]);
}

/// Its arguments are (self, dtype, layout, device, pin_memory, non_blocking, memory_format).
at::Tensor cast_of_logits(const CallOnLogits& call) {
  const auto& given = call.arguments;
  const at::Tensor& logits = call.logits;
  const bool stays =
      given[2].toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
      given[3].toOptional<at::Device>().value_or(logits.device()) == logits.device() &&
      !given[4].toOptional<bool>().value_or(false);
  if (!stays) return {};
  return copy_of_logits(call, given[1].toOptional<at::ScalarType>().value_or(logits.scalar_type()),
                        given[6]);
}

/// LibTorch's Linear adds its bias in place, and hand-written heads add theirs to a copy.
at::Tensor logits_plus_bias(const CallOnLogits& call) {
  const at::Tensor& logits = call.logits;
  const at::Tensor& bias = call.arguments[1].toTensor();
  const bool is_in_place = call.op.schema().is_mutable();
  const bool is_bias = call.is_beside_logits(bias) && bias.dim() > 0 &&
                       bias.dim() <= logits.dim() && bias.size(-1) == call.map.classes &&
                       bias.numel() == call.map.classes && call.arguments[2].toScalar().equal(1);
  // The loss adds it in the head's type, and fp16 may lack the range.
  const bool fits = bias.dtype() == logits.dtype() ||
                    (bias.scalar_type() == at::kFloat && logits.scalar_type() == at::kBFloat16);
  if (!is_bias || !fits || call.map.has_bias || call.map.is_log_softmax ||
      !logits.is_contiguous() || !call.map.rows_of(logits, logits.dim() - 1) ||
      !has_known_history(logits)) {
    return {};
  }
  if (is_in_place &&
      (logits.is_view() || logits.numel() != std::ssize(call.map.rows) * call.map.classes)) {
    return {};
  }
  const at::Tensor values = kept_for_logits(bias, bias.scalar_type());
  MakeMember add = [values](at::Tensor& result, const at::Tensor& from) {
    result.is_same(from) ? result.add_(values) : at::add_out(result, from, values);
  };
  at::Tensor sum = logits;
  if (is_in_place) {
    const at::Tensor memory = as_unfilled(logits);
    call.map.group->add({memory, memory, std::move(add)});
  } else {
    sum = member_from(call, bias.scalar_type(), c10::contiguous_strides(logits.sizes()),
                      std::move(add));
  }
  LogitMap& map = is_in_place ? call.map : *map_of(sum);
  map.has_bias = true;
  map.added_bias = values;
  return following(true, with_copy_history(sum, logits, bias));
}

/// Its arguments are (self, dim, dtype).
at::Tensor log_softmax_of_logits(const CallOnLogits& call) {
  const at::Tensor& logits = call.logits;
  std::optional<at::ScalarType> type = call.arguments[2].toOptional<at::ScalarType>();
  if (!type && logits.is_cuda() && dispatch::autocast_type(at::kCUDA)) type = at::kFloat;
  const int64_t dim = at::maybe_wrap_dim(call.arguments[1].toInt(), logits.dim());
  if (logits.dim() == 0 || !call.map.rows_of(logits, dim) ||
      call.map.group->is_in_later_checkpoint()) {
    return {};
  }
  const at::Tensor result = member_from(
      call, type.value_or(logits.scalar_type()), c10::contiguous_strides(logits.sizes()),
      [dim](at::Tensor& to, const at::Tensor& from) {
        at::_log_softmax_out(to, from.to(to.scalar_type()), dim, false);
      });
  if (!result.defined()) return {};
  map_of(result)->is_log_softmax = true;
  return following(has_known_history(logits), with_log_softmax_history(result, logits, dim));
}

void on_deferred_logits(const dispatch::BoxedOp& op);

const int kLossOfDeferredLogits = dispatch::add_route("aten::cross_entropy_loss", [] {
  static constexpr dispatch::Interceptor kInterceptor{
      [](const at::Tensor& tensor) { return map_of(tensor) != nullptr; }, &on_deferred_logits};
  dispatch::deferred_interceptor = &kInterceptor;
});

/// Its arguments are (input, target, weight, reduction, ignore_index, perhaps label_smoothing).
/// Nothing for labels that are unusual, or that torch would refuse.
std::optional<Labels> labels_of(const CallOnLogits& call) {
  const auto& given = call.arguments;
  const at::Tensor& targets = given[1].toTensor();
  const at::Tensor weights = or_undefined(given[2].toOptional<at::Tensor>());
  const double smoothing = given.size() > 5 ? given[5].toDouble() : 0;
  std::vector<int64_t> shape = call.logits.sizes().vec();
  shape.erase(shape.begin() + 1);
  if (!call.is_beside_logits(targets) || targets.scalar_type() != at::kLong ||
      targets.sizes() != shape || !given[4].isInt() || !is_valid_smoothing(smoothing)) {
    return std::nullopt;
  }
  if (weights.defined()) {
    const bool is_cast = dispatch::autocast_type(weights.device().type()).has_value();
    if (!call.is_beside_logits(weights) || weights.requires_grad() ||
        weights.sizes() != at::IntArrayRef{call.map.classes} ||
        (weights.dtype() != call.logits.dtype() &&
         (!is_cast || weights.scalar_type() != at::kFloat))) {
      return std::nullopt;
    }
  }
  const int64_t ignored = given[4].toInt();
  if (targets.is_cpu() && !Labels{targets.contiguous(), {}, ignored}.total_weight(call.map.classes))
    return std::nullopt;
  return Labels{targets, weights, ignored, smoothing};
}

at::Tensor loss_of_logits(const CallOnLogits& call) {
  const at::Tensor& logits = call.logits;
  const bool is_nll = call.op.schema().name() != "aten::cross_entropy_loss";
  const bool needs_gradient = c10::GradMode::is_enabled() && logits.requires_grad();
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (!scope || !(logits.is_cpu() ? scope->kernels : scope->cuda_kernels) || logits.dim() < 2 ||
      is_nll != call.map.is_log_softmax || (needs_gradient && !has_known_history(logits)) ||
      call.map.group->is_in_later_checkpoint()) {
    return {};
  }
  const std::optional<std::vector<int64_t>> rows = call.map.rows_of(logits, 1);
  const std::optional<Labels> labels = rows ? labels_of(call) : std::nullopt;
  if (!rows || !labels) return {};
  const at::Tensor matrix =
      logits.dim() == 2 ? logits : logits.movedim(1, -1).reshape({-1, call.map.classes});
  std::optional<Head> head =
      call.map.group->head_for_loss(static_cast<int64_t>(logits.nbytes()), needs_gradient);
  if (!head) return {};
  if (call.map.added_bias.defined()) head->bias = call.map.added_bias;
  // What packs saved tensors knows an offloaded or sharded weight by its storage. If autograd has
  // saved that for the input's gradient, nobody may change it before backward anyway.
  const at::Tensor given = call.map.group->weight();
  if (needs_gradient && given.defined() &&
      given.storage().data() == head->weight.storage().data() &&
      edges_of_operands(torch::autograd::impl::gradient_edge(matrix))[0].is_valid()) {
    head->weight = given;
  }

  at::Tensor loss = head_loss(matrix, *head, at::tensor(*rows).to(logits.device(), at::kLong, true),
                              *labels, {call.arguments[3].toInt(), is_nll});
  if (scope->tally) {
    head->has_kernel() || !logits.is_cpu()
        ? scope->tally->count_taken(kLossOfDeferredLogits)
        : scope->tally->count_declined(kLossOfDeferredLogits, "in tiles, by torch's matmul");
  }
  if (loss.dim() > 0 && logits.dim() > 2) loss = loss.view(call.arguments[1].toTensor().sizes());
  return dispatch::autocast_type(logits.device().type()) ? loss : loss.to(logits.scalar_type());
}

/// Null for an op that reads the logits.
RuleForLogits rule_for_logits(const c10::FunctionSchema& op) {
  static const auto rules = [] {
    std::unordered_map<std::string, RuleForLogits> all{
        {"aten::clone", &clone_of_logits},
        {"aten::_to_copy", &cast_of_logits},
        {"aten::add.Tensor", &logits_plus_bias},
        {"aten::add_.Tensor", &logits_plus_bias},
        {"aten::log_softmax.int", &log_softmax_of_logits}};
    const auto list = [&](RuleForLogits rule, std::initializer_list<const char*> names) {
      for (const char* name : names) all.emplace(std::string("aten::") + name, rule);
    };
    list(&loss_of_logits, {"cross_entropy_loss", "nll_loss", "nll_loss_nd"});
    // None of them repeats a row.
    list(&view_of_logits, {"_reshape_alias", "_unsafe_view", "alias", "detach", "permute",
                           "select.int", "slice.Tensor", "squeeze", "squeeze.dim", "squeeze.dims",
                           "t", "transpose.int", "unsqueeze", "view"});
    list(
        &composite_on_logits,
        {"contiguous", "flatten.using_ints", "mT", "moveaxis.int", "movedim.int", "movedim.intlist",
         "narrow", "numpy_T", "reshape", "reshape_as", "swapaxes", "swapdims", "to.device",
         "to.dtype", "to.dtype_layout", "to.other", "type_as", "unflatten.int", "view_as"});
    return all;
  }();
  const auto found = rules.find(c10::toString(op.operator_name()));
  return found == rules.end() ? nullptr : found->second;
}

void on_deferred_logits(const dispatch::BoxedOp& op) {
  const auto arguments = op.arguments();
  const RuleForLogits rule = rule_for_logits(op.schema());
  LogitMap* const map = rule ? map_of(arguments[0].toTensor()) : nullptr;
  if (map && !map->group->is_stored() && !dispatch::is_under_mode() &&
      !c10::InferenceMode::is_enabled()) {
    if (at::Tensor result = rule({op, arguments, arguments[0].toTensor(), *map});
        result.defined()) {
      op.set_results(std::move(result));
      return;
    }
  }
  dispatch::for_each_tensor(arguments, store_deferred);
  op.run();
}

}  // namespace
}  // namespace stoker::ops
