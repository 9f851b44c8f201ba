#include "stoker/optim/norm.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "stoker/kernels/update.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/spill.h"

namespace stoker::optim {

double global_norm(std::span<const at::Tensor> tensors) {
  const c10::NoGradGuard no_grad;
  const runtime::Sweeping in_case_of_offload;
  const std::optional<Isa> isa = update_isa();
  std::vector<kernels::SumOfSquares::Tensor> ours;
  std::vector<at::Tensor> others;
  for (const at::Tensor& tensor : tensors) {
    if (isa && suits_kernel(tensor)) {
      ours.push_back({runtime::array_of(tensor), tensor.numel()});
      continue;
    }
    // Repeated indices of a sparse gradient add up before they are squared.
    const at::Tensor values = tensor.is_sparse() ? tensor.coalesce().values() : tensor;
    const at::ScalarType wide = values.is_mps() ? at::kFloat : at::kDouble;
    const at::Tensor norm = at::linalg_vector_norm(values, 2, std::nullopt, false,
                                                   c10::promoteTypes(values.scalar_type(), wide));
    others.push_back(others.empty() ? norm : norm.to(others.front().options()));
  }
  double sum = 0;
  if (isa) kernels::run(*isa, kernels::SumOfSquares{ours, &sum});
  if (!others.empty()) sum += at::stack(others).square().sum().item<double>();
  return std::sqrt(sum);
}

}  // namespace stoker::optim
