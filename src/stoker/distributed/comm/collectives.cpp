#include "stoker/distributed/comm/collectives.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "stoker/ops/backward.h"

namespace stoker::distributed {
namespace {

using ops::AutogradContext;
using ops::variable_list;

struct Paired : torch::autograd::Function<Paired> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Transform* forward, Transform backward) {
    ops::Note<Transform>::write(context, std::move(backward));
    return (*forward)(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "create_graph cannot go through a model that is split over ranks; use a mesh that "
                "has only 'dp'");
    return {ops::Note<Transform>::read(context)(gradients[0]), {}, {}};
  }
};

at::Tensor summed(const at::Tensor& part, ProcessGroup& group) {
  return group.all_reduce(part.clone(at::MemoryFormat::Contiguous), "a tensor-parallel sum")();
}

at::Tensor joined(const at::Tensor& part, int64_t dim, ProcessGroup& group) {
  return at::cat(group.all_gather(part.contiguous(), "gathering activations")().unbind(), dim);
}

at::Tensor own_part(const at::Tensor& whole, int64_t dim, const ProcessGroup& group) {
  return whole.chunk(group.size(), dim)[group.rank()].clone(at::MemoryFormat::Contiguous);
}

}  // namespace

at::Tensor with_derivative(const at::Tensor& input, const Transform& forward, Transform backward) {
  return Paired::apply(input, &forward, std::move(backward));
}

at::Tensor fan_out(const at::Tensor& whole, ProcessGroup& group) {
  return with_derivative(
      whole, [](const at::Tensor& x) { return x; },
      [&group](const at::Tensor& gradient) { return summed(gradient, group); });
}

at::Tensor sum_up(const at::Tensor& part, ProcessGroup& group) {
  return with_derivative(
      part, [&](const at::Tensor& x) { return summed(x, group); },
      [](const at::Tensor& gradient) { return gradient; });
}

at::Tensor split_up(const at::Tensor& whole, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      whole, [&](const at::Tensor& x) { return own_part(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) { return joined(gradient, dim, group); });
}

at::Tensor join_up(const at::Tensor& part, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      part, [&](const at::Tensor& x) { return joined(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) { return own_part(gradient, dim, group); });
}

at::Tensor gather_shared(const at::Tensor& part, int64_t dim, ProcessGroup& group) {
  return with_derivative(
      part, [&](const at::Tensor& x) { return joined(x, dim, group); },
      [dim, &group](const at::Tensor& gradient) {
        return group.reduce_scatter(at::stack(gradient.chunk(group.size(), dim)).contiguous(),
                                    "summing a sequence's gradients")();
      });
}

at::Tensor send_rows(const at::Tensor& rows, const std::vector<int64_t>& sent,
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
