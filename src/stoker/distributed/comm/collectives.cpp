#include "stoker/distributed/comm/collectives.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "stoker/ops/backward.h"

namespace stoker::distributed {
namespace {

using ops::AutogradContext;
using ops::variable_list;

struct WithDerivative : torch::autograd::Function<WithDerivative> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Transform* forward, Transform backward) {
    ops::SavedInfo<Transform>::write(context, std::move(backward));
    return (*forward)(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "create_graph cannot go through a model that is split over ranks; use a mesh that "
                "has only 'dp'");
    return {ops::SavedInfo<Transform>::read(context)(gradients[0]), {}, {}};
  }
};

at::Tensor all_reduced(const at::Tensor& partial, ProcessGroup& group) {
  return group.all_reduce(partial.clone(at::MemoryFormat::Contiguous), "a tensor-parallel sum")();
}

at::Tensor all_gathered(const at::Tensor& shard, int64_t dim, ProcessGroup& group) {
  return at::cat(group.all_gather(shard.contiguous(), "gathering activations")().unbind(), dim);
}

at::Tensor own_shard(const at::Tensor& whole, int64_t dim, const ProcessGroup& group) {
  return whole.chunk(group.size(), dim)[group.rank()].clone(at::MemoryFormat::Contiguous);
}

}  // namespace

at::Tensor with_derivative(const at::Tensor& input, const Transform& forward, Transform backward) {
  return WithDerivative::apply(input, &forward, std::move(backward));
}

at::Tensor copy_to_tp(const at::Tensor& whole, ProcessGroup& group) {
  return with_derivative(
      whole, [](const at::Tensor& x) { return x; },
      [&group](const at::Tensor& gradient) { return all_reduced(gradient, group); });
}

at::Tensor all_reduce_from_tp(const at::Tensor& partial, ProcessGroup& group) {
  return with_derivative(
      partial, [&](const at::Tensor& x) { return all_reduced(x, group); },
      [](const at::Tensor& gradient) { return gradient; });
}

at::Tensor scatter_to_tp(const at::Tensor& whole, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      whole, [&](const at::Tensor& x) { return own_shard(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) { return all_gathered(gradient, dim, group); });
}

at::Tensor all_gather_from_tp(const at::Tensor& shard, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      shard, [&](const at::Tensor& x) { return all_gathered(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) { return own_shard(gradient, dim, group); });
}

at::Tensor all_gather_sequence(const at::Tensor& shard, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      shard, [&](const at::Tensor& x) { return all_gathered(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) {
        return group.reduce_scatter(at::stack(gradient.chunk(group.size(), dim)).contiguous(),
                                    "summing a sequence's gradients")();
      });
}

at::Tensor all_to_all_rows(const at::Tensor& rows, const std::vector<int64_t>& sent,
                           const std::vector<int64_t>& received, ProcessGroup& group) {
  constexpr const char* kDoing = "sending tokens to their experts";
  return with_derivative(
      rows,
      [&](const at::Tensor& x) {
        return group.all_to_all(x.contiguous(), sent, received, kDoing)();
      },
      [=, &group](const at::Tensor& gradient) {
        return group.all_to_all(gradient.contiguous(), received, sent, kDoing)();
      });
}

}  // namespace stoker::distributed
