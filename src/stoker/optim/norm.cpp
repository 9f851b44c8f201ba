#include "stoker/optim/norm.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "stoker/allocator/spill.h"
#include "stoker/kernels/update.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::optim {
namespace {

using Tensors = std::vector<at::Tensor>;

double sum_of_squares(const Tensors& norms) {
  return at::stack(norms).cpu().to(at::kDouble).square().sum().item<double>();
}

// Each of these takes tensors of one device.

double squares_by_kernel(const Tensors& tensors) {
  if (!tensors.front().is_cpu())
    return std::pow(ClipResult::from(grad_norm_on_cuda(tensors).cpu()).norm, 2);
  std::vector<kernels::SumOfSquares::Tensor> arrays;
  arrays.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    arrays.push_back(
        {runtime::array_of(tensor), tensor.numel(), runtime::TableGradients::live_blocks(tensor)});
  }
  double sum = 0;
  kernels::run(update_isa().value_or(Isa::portable), kernels::SumOfSquares{arrays, &sum});
  return sum;
}

double squares_by_torch(const Tensors& tensors) {
  const auto is_fp32_on_gpu = [](const at::Tensor& tensor) {
    return !tensor.is_cpu() && tensor.scalar_type() == at::kFloat;
  };
  // One launch for all. It overflows on huge values, which are then summed again.
  if (std::ranges::all_of(tensors, is_fp32_on_gpu)) {
    if (const double sum = sum_of_squares(at::_foreach_norm(tensors)); std::isfinite(sum))
      return sum;
  }
  Tensors norms;
  for (const at::Tensor& tensor : tensors) {
    const at::ScalarType wide = tensor.is_mps() ? at::kFloat : at::kDouble;
    norms.push_back(at::linalg_vector_norm(tensor, 2, std::nullopt, false,
                                           c10::promoteTypes(tensor.scalar_type(), wide)));
  }
  return sum_of_squares(norms);
}

}  // namespace

double global_norm(std::span<const at::Tensor> tensors) {
  const c10::NoGradGuard no_grad;
  const allocator::UnmapGuard in_case_of_offload;
  struct OnDevice {
    c10::Device device;
    Tensors for_kernel, for_torch;
  };
  std::vector<OnDevice> groups;
  for (const at::Tensor& tensor : tensors) {
    auto group = std::ranges::find(groups, tensor.device(), &OnDevice::device);
    if (group == groups.end()) group = groups.insert(group, {tensor.device()});
    // Repeated indices of a sparse gradient add up before they are squared.
    (suits_kernel(tensor) ? group->for_kernel : group->for_torch)
        .push_back(tensor.is_sparse() ? tensor.coalesce().values() : tensor);
  }
  double sum = 0;
  for (const OnDevice& group : groups) {
    if (!group.for_kernel.empty()) sum += squares_by_kernel(group.for_kernel);
    if (!group.for_torch.empty()) sum += squares_by_torch(group.for_torch);
  }
  return std::sqrt(sum);
}

}  // namespace stoker::optim
