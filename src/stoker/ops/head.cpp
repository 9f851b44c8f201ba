#include "stoker/ops/head.h"

#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/graph.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/matmul.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using torch::autograd::CppNode;
using torch::autograd::Edge;

std::optional<Isa> head_matmul_isa(const at::Tensor& a, const at::Tensor& b) {
  if (!is_plain_float_or_half(a) || !is_plain_cpu(b) ||
      (b.scalar_type() != at::kFloat && b.dtype() != a.dtype())) {
    return std::nullopt;
  }
  if (!is_half(a)) return matmul_isa();
  return runtime::leaves_matmuls_to_torch(a.scalar_type()) ? std::nullopt
                                                           : low_precision_matmul_isa();
}

// The results come by pointer, so that autograd does not take them for inputs.

struct DeferredLinear : torch::autograd::Function<DeferredLinear> {
  struct Info {
    at::ScalarType input_type;
    at::ScalarType weight_type;
    bool has_bias;
    bool weight_is_transposed;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias,
                            const at::Tensor* rounded, const at::Tensor* result) {
    context->set_materialize_grads(false);
    context->save_for_backward({weight.requires_grad() ? *rounded : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor()});
    SavedInfo<Info>::write(context, {input.scalar_type(), weight.scalar_type(), bias.has_value(),
                                     weight.stride(0) < weight.stride(1)});
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(5);
    if (!gradients[0].defined()) return results;
    const dispatch::NoAutocastGuard no_autocast;
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor upstream = gradients[0].reshape({-1, gradients[0].size(-1)});
    const auto matmul = [&](const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
      if (type == a.scalar_type() && type == b.scalar_type()) return a.mm(b);
      if (needs_torch_ops(upstream)) return a.mm(b.to(a.scalar_type()));
      at::Tensor c = a.new_empty({a.size(0), b.size(1)}, type);
      head_matmul(c, a, b);
      return c;
    };
    if (context->needs_input_grad(0)) results[0] = matmul(upstream, saved[1], info.input_type);
    if (context->needs_input_grad(1)) {
      at::Tensor x = saved[0];
      if (c10::GradMode::is_enabled() && x.scalar_type() != info.input_type) {
        x = as_input(x.to(info.input_type), 0).to(x.scalar_type());
      }
      results[1] = info.weight_is_transposed ? matmul(x.t(), upstream, info.weight_type).t()
                                             : matmul(upstream.t(), x, info.weight_type);
    }
    if (info.has_bias && context->needs_input_grad(2)) results[2] = upstream.sum(0);
    return results;
  }
};

/// The engine casts each gradient to its input's type, and sums it to its shape.
struct DeferredCopy : torch::autograd::Function<DeferredCopy> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& source,
                            const Optional& bias, const at::Tensor* result) {
    context->set_materialize_grads(false);
    context->saved_data["has_bias"] = bias.has_value();
    if (result->is_same(source)) context->mark_dirty({source});
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const bool wants_bias =
        context->saved_data["has_bias"].toBool() && context->needs_input_grad(1);
    return {gradients[0], wants_bias ? gradients[0] : at::Tensor(), {}};
  }
};

struct DeferredLogSoftmax : torch::autograd::Function<DeferredLogSoftmax> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*source*/, int64_t dim,
                            const at::Tensor* result) {
    context->set_materialize_grads(false);
    context->save_for_backward({*result});
    context->saved_data["dim"] = dim;
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(3);
    const at::Tensor result = context->get_saved_variables()[0];
    return {at::_log_softmax_backward_data(gradients[0], result, context->saved_data["dim"].toInt(),
                                           result.scalar_type()),
            {},
            {}};
  }
};

template <class Function>
bool is_edge_to(const Edge& edge) {
  return dynamic_cast<const CppNode<Function>*>(edge.function.get()) != nullptr;
}

}  // namespace

bool Head::has_kernel() const { return head_matmul_isa(input, weight).has_value(); }

void Head::logits_into(const at::Tensor& logits, const at::Tensor& rows, int64_t first) const {
  const at::ScalarType type = rows.scalar_type();
  const at::Tensor matrix = weight.narrow(0, first, logits.size(1)).t();
  if (!bias.defined()) return head_matmul(logits, rows, matrix);
  const at::Tensor addend = bias.flatten().narrow(0, first, logits.size(1)).to(type);
  if (const std::optional<Isa> isa = head_matmul_isa(rows, matrix)) {
    return matmul_into(*isa, logits, rows, matrix, 1, widened(addend).contiguous());
  }
  at::Tensor result = logits;
  at::addmm_out(result, addend, rows, matrix.to(type));
}

void head_matmul(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
  if (const std::optional<Isa> isa = head_matmul_isa(a, b)) {
    return matmul_into(*isa, c, a, b, 1, {}, accumulate);
  }
  const at::Tensor rounded = b.to(a.scalar_type());
  at::Tensor result = c;
  if (c.dtype() == a.dtype()) {
    accumulate ? result.addmm_(a, rounded) : at::mm_out(result, a, rounded);
  } else {
    accumulate ? result.add_(a.mm(rounded)) : result.copy_(a.mm(rounded));
  }
}

at::Tensor with_linear_history(const at::Tensor& result, const at::Tensor& input,
                               const at::Tensor& rounded, const at::Tensor& weight,
                               const at::Tensor& bias) {
  return DeferredLinear::apply(input, weight, if_defined(bias), &rounded, &result);
}

at::Tensor with_copy_history(const at::Tensor& result, const at::Tensor& source,
                             const at::Tensor& bias) {
  return DeferredCopy::apply(source, if_defined(bias), &result);
}

at::Tensor with_log_softmax_history(const at::Tensor& result, const at::Tensor& source,
                                    int64_t dim) {
  return DeferredLogSoftmax::apply(source, dim, &result);
}

std::array<Edge, 3> edges_of_operands(Edge logits) {
  std::array<Edge, 3> edges;
  for (; logits.is_valid(); logits = Edge(logits.function->next_edge(0))) {
    const torch::autograd::edge_list& next = logits.function->next_edges();
    if (is_edge_to<DeferredCopy>(logits) && next.size() == 2) edges[2] = next[1];
    if (!is_edge_to<DeferredLinear>(logits)) continue;
    std::ranges::copy(next, edges.begin());
    break;
  }
  return edges;
}

bool is_gradient_observed(Edge logits) {
  for (; logits.is_valid(); logits = Edge(logits.function->next_edge(0))) {
    if (dispatch::is_gradient_observed_at(*logits.function)) return true;
    if (is_edge_to<DeferredLinear>(logits)) break;
  }
  return false;
}

}  // namespace stoker::ops
