// Enough of CUDA's autocast for the tests' models on the stand-in GPU.

#include <ATen/autocast_mode.h>

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(nll_loss, fp32)
  m.impl("binary_cross_entropy",
         [](const at::Tensor& /*input*/, const at::Tensor& /*target*/,
            const std::optional<at::Tensor>& /*weight*/, int64_t /*reduction*/) -> at::Tensor {
           TORCH_CHECK(false, "binary_cross_entropy and BCELoss are unsafe to autocast");
         });
}
