#include "stoker/distributed/experts.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/repeat_interleave.h>

#include "stoker/core/options.h"
#include "stoker/core/tensors.h"
#include "stoker/distributed/comm/collectives.h"
#include "stoker/distributed/mesh_mode.h"

namespace stoker::distributed {
namespace {

std::vector<int64_t> numbers_in(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().contiguous();
  return {dense.const_data_ptr<int64_t>(), dense.const_data_ptr<int64_t>() + dense.numel()};
}

at::Tensor stable_order(const at::Tensor& keys) { return keys.argsort(/*stable=*/true, 0, false); }

/// The tokens are in the order of their experts. One that has none still gets a gradient, of zeros.
at::Tensor run_experts(const at::Tensor& tokens, const at::Tensor& counts, const at::Tensor& up,
                       const at::Tensor& down) {
  std::vector<at::Tensor> parts = tokens.split_with_sizes(numbers_in(counts));
  const std::vector<at::Tensor> ups = up.unbind();
  const std::vector<at::Tensor> downs = down.unbind();
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = at::linear(at::gelu(at::linear(parts[i], ups[i])), downs[i]);
  }
  return at::cat(parts);
}

at::Tensor run_across(const at::Tensor& tokens, const at::Tensor& counts, const at::Tensor& up,
                      const at::Tensor& down, ProcessGroup& group) {
  const int64_t own = up.size(0);
  const std::vector<int64_t> one_each(group.size(), 1);
  const at::Tensor outgoing = counts.view({group.size(), own});
  const at::Tensor incoming =
      group.all_to_all(outgoing, one_each, one_each, "counting each expert's tokens")();
  const std::vector<int64_t> sent = numbers_in(outgoing.sum(1));
  const std::vector<int64_t> received = numbers_in(incoming.sum(1));
  // They come by rank and then by expert.
  const at::Tensor order = stable_order(at::arange(own, counts.options())
                                            .repeat({group.size()})
                                            .repeat_interleave(incoming.flatten()));
  const at::Tensor arrived = all_to_all_rows(tokens, sent, received, group).index_select(0, order);
  const at::Tensor outputs = run_experts(arrived, incoming.sum(0), up, down);
  return all_to_all_rows(outputs.index_select(0, order.argsort()), received, sent, group);
}

}  // namespace

Mixed mix_experts(const at::Tensor& input, const at::Tensor& router, const at::Tensor& up,
                  const at::Tensor& down, int64_t top_k) {
  const int64_t experts = router.size(0);
  between(1, experts).check("top_k", top_k);
  const at::Tensor tokens = input.reshape({-1, input.size(-1)});
  const at::Tensor chances = widened(at::linear(tokens, router)).softmax(-1);
  const auto [best, chosen] = chances.topk(top_k);
  const at::Tensor choices = chosen.flatten();
  const at::Tensor order = stable_order(choices);
  const at::Tensor counts = choices.bincount({}, experts);
  const at::Tensor sorted = tokens.index_select(0, order.div(top_k, "floor"));

  MeshMode* const mode = MeshMode::current();
  const int64_t ranks = mode ? mode->device_mesh().size(Axis::ep) : 1;
  TORCH_CHECK_VALUE(up.size(0) == experts || up.size(0) * ranks == experts, "the router has ",
                    experts, " experts, but there are weights for ", up.size(0),
                    "; a layer that is split over 'ep' runs only within its Accelerator's scope");
  const at::Tensor outputs =
      up.size(0) == experts
          ? run_experts(sorted, counts, up, down)
          : run_across(sorted, counts, up, down, mode->device_mesh().along(Axis::ep));
  const at::Tensor by_token =
      outputs.index_select(0, order.argsort()).view({tokens.size(0), top_k, tokens.size(1)});
  const at::Tensor shares = best.div(best.sum(-1, /*keepdim=*/true)).unsqueeze(-1);
  return {by_token.mul(shares).sum(1).to(outputs.scalar_type()).view(input.sizes()),
          chances.mean(0).mul(counts).sum().mul(experts).div(choices.numel())};
}

std::array<at::Tensor, 3> new_experts(int64_t width, int64_t hidden, int64_t experts,
                                      int64_t top_k) {
  at_least(1).check("d_model", width);
  at_least(1).check("d_hidden", hidden);
  at_least(1).check("num_experts", experts);
  between(1, experts).check("top_k", top_k);
  const auto uniform = [](at::IntArrayRef sizes) {
    const double bound = 1 / std::sqrt(static_cast<double>(sizes.back()));
    return at::empty(sizes).uniform_(-bound, bound);
  };
  return {uniform({experts, width}), uniform({experts, hidden, width}),
          uniform({experts, width, hidden})};
}

MixtureOfExpertsImpl::MixtureOfExpertsImpl(int64_t d_model, int64_t d_hidden, int64_t num_experts,
                                           int64_t top_k)
    : top_k_(top_k) {
  const auto weights = new_experts(d_model, d_hidden, num_experts, top_k);
  router = register_parameter("router", weights[0]);
  experts_up = register_parameter("experts_up", weights[1]);
  experts_down = register_parameter("experts_down", weights[2]);
}

Mixed MixtureOfExpertsImpl::mix(const at::Tensor& input) const {
  return mix_experts(input, router, experts_up, experts_down, top_k_);
}

}  // namespace stoker::distributed
