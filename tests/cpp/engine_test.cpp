#include <gtest/gtest.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "support.h"

namespace stoker {
namespace {

namespace optimizers = torch::optim;
using Parameters = std::vector<Tensor>;

/// Steps under Stoker, then by the optimizer itself, then under Stoker again, so that each must
/// carry on from the state that the other left. Gradients are equal on both sides.
template <class Optimizer, class Options>
void expect_same_updates(const Options& options, const std::string& path) {
  const auto ours = make_net();
  const auto plain = make_net();
  Optimizer our_optimizer(ours->parameters(), options);
  Optimizer plain_optimizer(plain->parameters(), options);
  Accelerator accelerator(ours, our_optimizer, quiet());
  for (int step = 0; step < 6; ++step) {
    const Tree batch = make_batch();
    plain_optimizer.zero_grad();
    plain->loss(batch).backward();
    accelerator.backward(ours->loss(batch));
    for (const auto& item : plain->named_parameters()) {
      const Tensor& gradient = item.value().grad();
      if (gradient.defined()) ours->named_parameters()[item.key()].grad().copy_(gradient);
    }
    plain_optimizer.step();
    if (step == 3) {
      our_optimizer.step();
      accelerator.discard();
    }
    accelerator.update();
  }
  expect_same_weights(*ours, *plain);
  EXPECT_EQ(our_optimizer.state().size(), plain_optimizer.state().size());
  EXPECT_NE(accelerator.report().text().find(path), std::string::npos) << accelerator.report();
}

TEST(Accelerator, AdoptsLibTorchsOptimizersWithTheirStateKeptTrue) {
  using namespace optimizers;
  expect_same_updates<AdamW>(AdamWOptions(0.01).weight_decay(0.1), "AdamW, fused");
  expect_same_updates<Adam>(AdamOptions(0.01).weight_decay(0.1).amsgrad(true), "Adam, fused");
  expect_same_updates<optimizers::SGD>(SGDOptions(0.1).weight_decay(0.1), "SGD, fused");
  expect_same_updates<optimizers::SGD>(SGDOptions(0.1).momentum(0.9).dampening(0.2), "SGD, fused");
  expect_same_updates<optimizers::SGD>(SGDOptions(0.1).momentum(0.9).nesterov(true), "SGD, fused");
  expect_same_updates<RMSprop>(RMSpropOptions(0.01).momentum(0.5).centered(true), "RMSprop, fused");
}

TEST(Accelerator, AnyOtherOptimizerRunsItsOwnStep) {
  expect_same_updates<optimizers::Adagrad>(optimizers::AdagradOptions(0.01), "Adagrad, by its own");
}

TEST(Accelerator, UnevenMicroBatchesGiveTheGradientOfOneLargeBatch) {
  const auto ours = make_net();
  const auto plain = make_net();
  optimizers::SGD our_optimizer(ours->parameters(), 1.0);
  optimizers::SGD plain_optimizer(plain->parameters(), 1.0);
  Accelerator accelerator(ours, our_optimizer, quiet(2));
  const Tree whole = make_batch(11);
  accelerator.step(whole.map([](const Tensor& all) { return all.slice(0, 0, 3); }),
                   [&](const Tree& batch) { return ours->loss(batch); });
  accelerator.step(
      whole.map([](const Tensor& all) { return all.slice(0, 3); }), [&](const Tree& batch) {
        return Tree::Dict{{"loss", ours->loss(batch)}, {"count", 8}, {"more", ours->unused * 2}};
      });
  plain->loss(whole).backward();
  plain_optimizer.step();

  expect_same_weights(*ours, *plain);
  EXPECT_FALSE(accelerator.last_output()["more"].tensor().requires_grad());
  for (const auto& use : accelerator.report().ops) EXPECT_EQ(use.declined, 0) << use.op;
  EXPECT_EQ(accelerator.report().ops.size(), 5U) << accelerator.report();
}

TEST(Accelerator, ReportsWhereItsTimeWent) {
  const auto ours = make_net();
  optimizers::SGD optimizer(ours->parameters(), 0.01);
  Accelerator accelerator(ours, optimizer, quiet());
  for (int step = 0; step < 3; ++step) {
    accelerator.step(make_batch(), [&](const Tree& batch) { return ours->loss(batch).erf(); });
  }
  const profile::Timing timing = accelerator.report().timing;
  EXPECT_EQ(timing.steps, 3);
  EXPECT_GT(timing.phases.at(profile::Phase::backward), 0);
  EXPECT_EQ(timing.phases.at(profile::Phase::save), 0);
  EXPECT_GT(timing.sample.kernel_seconds, 0);
  EXPECT_EQ(std::ranges::count(timing.sample.torch_ops, "erf", &profile::OpTime::op), 1);
}

TEST(Accelerator, ClipsAndSkips) {
  Scalar model;
  optimizers::SGD optimizer(model.parameters(), 1.0);
  Accelerator accelerator(model, optimizer, {.max_grad_norm = 2, .verbose = false});
  accelerator.step(5.0, model.forward());
  EXPECT_EQ(accelerator.grad_norm(), 5);
  accelerator.step(double{INFINITY}, model.forward());
  EXPECT_NEAR(model.value(), -2, 1e-6);
  EXPECT_EQ(accelerator.updates(), 1);
  EXPECT_EQ(accelerator.skipped(), 1);
}

TEST(Accelerator, ASchedulerAndAnEmaCountEachUpdateOnceEvenIfSteppedByHand) {
  const auto run = [](bool by_hand) {
    Scalar model;
    optimizers::SGD optimizer(model.parameters(), 1.0);
    optimizers::StepLR scheduler(optimizer, 1, 0.5);
    EMA ema(model, 0.5, std::nullopt, /*warmup=*/false);
    AcceleratorConfig config = quiet();
    config.scheduler_interval = "update";
    Accelerator accelerator(model, optimizer, config, {.scheduler = scheduler, .ema = &ema});
    for (int step = 0; step < 4; ++step) {
      accelerator.step(1.0, model.forward());
      if (!by_hand) continue;
      scheduler.step();
      ema.update();
    }
    const double weight = model.value();
    const auto swap = ema.average_parameters();
    return std::pair(weight, model.value());
  };
  // LibTorch's StepLR first halves the rate at its second step.
  EXPECT_EQ(run(false), std::pair(-2.75, -2.3125));
  EXPECT_EQ(run(true), run(false));
}

TEST(Accelerator, AnExceptionDiscardsTheWindowAndLeavesItUsable) {
  Scalar model;
  optimizers::SGD optimizer(model.parameters(), 1.0);
  Accelerator accelerator(model, optimizer, quiet(2));
  accelerator.step(100.0, model.forward());
  EXPECT_THROW(accelerator.step({}, [&](const Tree&) { return model.weight.expand({2}); }),
               c10::ValueError);
  accelerator.step(1.0, model.forward());
  accelerator.step(3.0, model.forward());
  EXPECT_EQ(model.value(), -2);
}

TEST(Accelerator, RefusesBadArguments) {
  Scalar model;
  Scalar other;
  optimizers::SGD optimizer(model.parameters(), 1.0);
  EXPECT_THROW(Accelerator(other, optimizer), c10::ValueError);
  EXPECT_THROW(Accelerator(model, optimizer, quiet(0)), c10::ValueError);
  EXPECT_THROW(Accelerator(model, optimizer, {.dtype = "int8"}), c10::ValueError);
  EXPECT_THROW(AcceleratorConfig::options().with({}, {{"kernel", true}}), c10::TypeError);
  EXPECT_THROW(make_batch()[2], c10::IndexError);
}

TEST(Accelerator, TwoOfThemKeepTheirGradientsApart) {
  Scalar generator;
  Scalar critic;
  optimizers::SGD generator_optimizer(generator.parameters(), 1.0);
  optimizers::SGD critic_optimizer(critic.parameters(), 1.0);
  Accelerator forger(generator, generator_optimizer, quiet(2));
  Accelerator judge(critic, critic_optimizer, quiet(2));
  for (int step = 0; step < 4; ++step) {
    judge.step(1.0, critic.forward());
    forger.step({}, [&](const Tree&) { return 3 * generator.weight + 100 * critic.weight; });
  }
  EXPECT_EQ(critic.value(), -2);
  EXPECT_EQ(generator.value(), -6);
}

TEST(Verify, AgreesOnAModelWithDropout) {
  const std::vector<Tree> batches{make_batch(), make_batch(5)};
  const Verification result = verify(
      [] {
        auto net = std::make_shared<Net>();
        net->dropout = 0.5;
        return net;
      },
      [](const Parameters& parameters) { return optimizers::AdamW(parameters); }, batches,
      [](const std::shared_ptr<Net>& net, const Tree& batch) { return net->loss(batch); }, quiet());
  EXPECT_TRUE(result.ok) << result;
  EXPECT_LT(result.max_error, 1e-6);
}

TEST(LinearCrossEntropy, EqualsItsTwoSteps) {
  const Tree batch = make_batch();
  const Tensor weight = torch::randn({5, 12}, torch::requires_grad());
  const Tensor expected = torch::cross_entropy_loss(torch::linear(batch[0], weight), batch[1]);
  const Tensor ours = linear_cross_entropy(batch[0], weight, batch[1]);
  (ours - expected).backward();
  EXPECT_TRUE(ours.allclose(expected));
  EXPECT_LT(weight.grad().abs().max().item<float>(), 1e-6);
}

}  // namespace
}  // namespace stoker
