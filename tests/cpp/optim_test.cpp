#include <gtest/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "support.h"

namespace stoker {
namespace {

namespace optimizers = torch::optim;

void transfer(const optimizers::Optimizer& from, optimizers::Optimizer& to) {
  std::stringstream file;
  torch::save(from, file);
  torch::load(to, file);
}

void give_equal_gradients(Net& ours, Net& plain) {
  for (const auto& item : plain.named_parameters()) {
    item.value().mutable_grad() = torch::randn_like(item.value());
    ours.named_parameters()[item.key()].mutable_grad() = item.value().grad().clone();
  }
}

/// Stoker's optimizer and LibTorch's take turns on one model, handing over by file.
template <class Ours, class Theirs, class Options>
void expect_interchangeable(const Options& options) {
  const auto net = make_net();
  const auto plain = make_net();
  Theirs unbroken(plain->parameters(), options);
  Theirs theirs(net->parameters(), options);
  for (int round = 0; round < 3; ++round) {
    Ours ours(net->parameters());
    transfer(theirs, ours);
    give_equal_gradients(*net, *plain);
    ours.step();
    unbroken.step();
    transfer(ours, theirs);
    give_equal_gradients(*net, *plain);
    theirs.step();
    unbroken.step();
  }
  expect_same_weights(*net, *plain);
}

TEST(Optimizers, TakeTurnsWithLibTorchsByFile) {
  expect_interchangeable<FusedAdamW, optimizers::AdamW>(
      optimizers::AdamWOptions(0.01).betas({0.5, 0.9}).amsgrad(true));
  expect_interchangeable<SGD, optimizers::SGD>(
      optimizers::SGDOptions(0.1).momentum(0.9).dampening(0.5));
  expect_interchangeable<RMSProp, optimizers::RMSprop>(
      optimizers::RMSpropOptions(0.01).eps(1e-3).momentum(0.5).centered(true));
}

TEST(Optimizers, EachTrainsInAnAcceleratorAndResumesBitForBit) {
  for (const char* name : {"AdamW", "lion", "sgd", "rmsprop", "adafactor", "muon"}) {
    const OptimizerConfig config{name, {{"lr", 0.01}}};
    const auto net = make_net();
    const auto twin = make_net();
    const Tree batch = make_batch();
    const auto train = [&](Net& model, optimizers::Optimizer& optimizer, int steps) {
      Accelerator accelerator(model, optimizer, quiet());
      for (int step = 0; step < steps; ++step) {
        accelerator.step(batch, [&](const Tree& moved) { return model.loss(moved); });
      }
      EXPECT_NE(accelerator.report().text().find(", fused"), std::string::npos) << name;
    };
    const auto before = net->loss(batch).item<double>();
    train(*net, *OptimizerFactory::create(config, net).optimizer, 6);
    EXPECT_LT(net->loss(batch).item<double>(), before) << name;

    const auto first = OptimizerFactory::create(config, twin);
    const auto second = OptimizerFactory::create({name}, twin);
    train(*twin, *first.optimizer, 3);
    transfer(*first.optimizer, *second.optimizer);
    train(*twin, *second.optimizer, 3);
    EXPECT_TRUE(twin->first->weight.equal(net->first->weight)) << name;
  }
}

TEST(Optimizers, RefuseBadSettingsAndStateWithNothingChanged) {
  const Tensor weight = torch::zeros({3});
  EXPECT_THROW(Lion({weight}, {.betas = {0.9, 1}}), c10::ValueError);

  const Tensor other = torch::zeros({4});
  other.mutable_grad() = torch::ones({4});
  Lion source({other}, {.lr = 0.5});
  source.step();
  EXPECT_TRUE(other.equal(torch::full({4}, -0.5)));
  Lion target({weight});
  EXPECT_THROW(transfer(source, target), c10::ValueError);
  EXPECT_EQ(target.settings().lr, 1e-4);
  EXPECT_TRUE(target.state().empty());
}

TEST(Schedule, CountsEachUpdateOnceAndIsRestored) {
  Scalar model;
  SGD optimizer(model.parameters(), {.lr = 1});
  LRSchedule schedule = get_scheduler("linear", optimizer, 2, 6);
  {
    Accelerator accelerator(model, optimizer, quiet(2), {.scheduler = schedule});
    for (int batch = 0; batch < 8; ++batch) {
      schedule.step();
      accelerator.step(1.0, model.forward());
    }
  }
  EXPECT_EQ(model.value(), -(0 + 0.5 + 1 + 0.75));

  optimizers::SGD other(model.parameters(), 7);
  LRSchedule resumed = get_scheduler("constant", other);
  resumed.load_state_dict(schedule.state_dict());
  EXPECT_EQ(other.param_groups()[0].options().get_lr(), 0.5);
  resumed.step();
  EXPECT_EQ(other.param_groups()[0].options().get_lr(), 0.25);
}

TEST(Factory, ReadsJsonAndSparesMaskedParameters) {
  const OptimizerConfig config = OptimizerConfig::from_json(
      "\xef\xbb\xbf"
      R"({"name": "AdamW", "weight_decay": 5e-1, "scheduler": {"learning_rate": 1}})");
  const auto net = make_net();
  const auto plain = make_net();
  const auto made = OptimizerFactory::create(
      OptimizerConfig::from_json(config.to_json()), net,
      [](const std::string& name, const Tensor&) { return name.ends_with("weight"); });
  for (const Tensor& parameter : net->parameters())
    parameter.mutable_grad() = torch::zeros_like(parameter);
  made.optimizer->step();
  EXPECT_TRUE(net->first->weight.equal(plain->first->weight / 2));
  EXPECT_TRUE(net->first->bias.equal(plain->first->bias));
}

TEST(Factory, TakesRegisteredMakersAndRefusesUnknownNames) {
  const auto adagrad = [](std::span<const OptimizerFactory::Group> groups) {
    return std::make_unique<optimizers::Adagrad>(groups[0].parameters, 2);
  };
  OptimizerFactory::register_optimizer("Adagrad", adagrad);
  OptimizerFactory::register_scheduler(
      "slow", [](optimizers::Optimizer& optimizer, const SchedulerConfig&) {
        return std::make_unique<LRSchedule>(optimizer, Schedule{.max_lr = 0.125});
      });
  const auto net = make_net();
  const auto made = OptimizerFactory::create({"adagrad", {}, SchedulerConfig{"slow"}}, net);
  EXPECT_EQ(
      dynamic_cast<optimizers::Adagrad&>(*made.optimizer).param_groups()[0].options().get_lr(),
      0.125);
  EXPECT_THROW(OptimizerFactory::register_optimizer("fused_adamw", adagrad), c10::ValueError);
  EXPECT_THROW(OptimizerFactory::create({"adam"}, net), c10::ValueError);
  EXPECT_THROW(OptimizerFactory::create({"lion", {{"rate", 1.0}}}, net), c10::TypeError);
}

TEST(SWA, AveragesWeightsAndMeasuresBatchNormAnew) {
  torch::nn::BatchNorm1d model(1);
  model->eval();
  optimizers::SGD optimizer(model->parameters(), 1);
  SWA swa(model, /*swa_start_epoch=*/1, /*swa_lr=*/0.25);
  swa.attach_optimizer(optimizer);
  for (int epoch = 0; epoch < 4; ++epoch) {
    model->bias.detach().fill_(epoch);
    swa.update(epoch);
  }
  const std::vector<Tree> batches{torch::full({4, 1}, 1.0), torch::full({4, 1}, 2.0),
                                  torch::full({4, 1}, 6.0)};
  swa.finalize(batches, [&](const Tree& batch) { model(batch); });
  EXPECT_FLOAT_EQ(model->bias.item<float>(), 2);
  EXPECT_FLOAT_EQ(model->running_mean.item<float>(), 3);
  EXPECT_EQ(model->options.momentum(), 0.1);
  EXPECT_FALSE(model->is_training());
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.25);
}

}  // namespace
}  // namespace stoker
