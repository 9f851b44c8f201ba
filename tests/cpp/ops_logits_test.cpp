#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/functional/loss.h>

#include "stoker/ops/deferred.h"
#include "support.h"

namespace stoker {
namespace {

TEST(Logits, LibTorchsLinearHasItsLossWithoutThemAndTheyCanBeReadAfterTheUpdate) {
  torch::manual_seed(0);
  torch::nn::Linear head(8, 9000);
  const Tree batch{torch::randn({4, 16, 8}), torch::randint(9000, {4, 16}, torch::kLong)};
  Tensor logits;
  const auto forward = [&](const Tree& given) {
    logits = head(given[0]);
    return torch::nn::functional::cross_entropy(logits.transpose(1, 2), given[1]);
  };
  const Tensor expected_loss = forward(batch);
  const Tensor expected_logits = logits.detach();
  const auto expected = torch::autograd::grad({expected_loss}, head->parameters());

  FusedAdamW optimizer(head->parameters());
  Accelerator accelerator(head.ptr(), optimizer, quiet(/*window=*/2));
  EXPECT_TRUE(accelerator.step(batch, forward).allclose(expected_loss));
  EXPECT_TRUE(head->weight.grad().allclose(expected[0], 1e-4, 1e-7));
  EXPECT_TRUE(head->bias.grad().allclose(expected[1], 1e-4, 1e-7));
  accelerator.step(batch, forward);
  EXPECT_TRUE(dispatch::is_deferred(logits));
  EXPECT_TRUE(logits.allclose(expected_logits, 1e-5, 1e-6));
}

}  // namespace
}  // namespace stoker
