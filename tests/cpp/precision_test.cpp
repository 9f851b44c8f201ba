#include <gtest/gtest.h>
#include <torch/optim/sgd.h>

#include "support.h"

namespace stoker {
namespace {

double relative_error(const Tensor& ours, const Tensor& plain) {
  return ((ours - plain).norm() / plain.norm()).item<double>();
}

TEST(Precision, EachTypeGivesGradientsNearThoseOfFp32) {
  for (const auto& [dtype, tolerance] :
       {std::pair("bf16", 2e-2), {"fp16", 3e-3}, {"f8_e4m3", 0.2}, {"p=bf16", 2e-2}}) {
    const auto net = make_net();
    const auto plain = make_net();
    const Tree batch = make_batch();
    FusedAdamW optimizer(net->parameters());
    Accelerator accelerator(net, optimizer, {.dtype = dtype, .grad_accum_steps = 2});
    accelerator.step(batch, [&](const Tree& moved) { return net->loss(moved); });
    plain->loss(batch).backward();
    const double scale = accelerator.loss_scale() ? accelerator.loss_scale()->loss_scale() : 1;
    const double error =
        relative_error(net->first->weight.grad() / scale, plain->first->weight.grad());
    EXPECT_GT(error, 1e-5) << dtype;
    EXPECT_LT(error, tolerance) << dtype;
  }
}

TEST(Precision, AnOverflowSkipsTheUpdateAndLowersTheScale) {
  Scalar model;
  torch::optim::SGD optimizer(model.parameters(), 1);
  Accelerator accelerator(model, optimizer, quiet(), {.loss_scale = LossScaleConfig{1024}});
  for (const double gradient : {1.0, 1e38, 2.0}) accelerator.step(gradient, model.forward());
  EXPECT_EQ(model.value(), -3);
  EXPECT_EQ(accelerator.skipped(), 1);
  EXPECT_EQ(accelerator.loss_scale()->loss_scale(), 512);
}

TEST(Precision, LibTorchsSgdMovesBf16WeightsByLessThanTheirSpacing) {
  torch::nn::Linear model(1000, 10);
  model->weight.detach().fill_(1.5);
  torch::optim::SGD optimizer(model->parameters(), 1e-3);
  Accelerator accelerator(model, optimizer,
                          {.dtype = "p=bf16", .max_grad_norm = 0, .verbose = false});
  for (int step = 0; step < 50; ++step) {
    accelerator.step({}, [&](const Tree&) { return model->weight.sum(); });
  }
  EXPECT_EQ(model->weight.scalar_type(), torch::kBFloat16);
  EXPECT_NEAR(model->weight.mean(torch::kDouble).item<double>(), 1.45, 1e-3);
  EXPECT_LT(model->weight.max().item<double>(), 1.51);
  EXPECT_GT(model->weight.min().item<double>(), 1.3);
}

TEST(PrecisionHandler, ScalesTheLossOfAPlainLoop) {
  const auto net = make_net();
  const auto plain = make_net();
  const Tree batch = make_batch();
  PrecisionHandler handler(Policy::from_string("c=f16,o=f32"));
  const auto step =
      handler.training_step_wrapper([&](const Tree& inputs) { return net->loss(inputs) * 1e-7; });
  EXPECT_TRUE(step(batch).finite);
  (plain->loss(batch) * 1e-7).backward();
  EXPECT_LT(relative_error(net->first->weight.grad(), plain->first->weight.grad()), 1e-2);

  const Tensor output =
      handler.inference_wrapper([&](const Tree& x) { return net->first(x); })(batch[0]);
  EXPECT_TRUE(output.equal(output.to(torch::kHalf).to(torch::kFloat)));
  EXPECT_THROW(Policy::from_string("c=f15"), c10::ValueError);
}

}  // namespace
}  // namespace stoker
