// With no options, a C++ program trains as a plain loop does, or is told why not.

#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "stoker/engine/config.h"
#include "support.h"

namespace stoker {
namespace {

const AcceleratorConfig kByDefault{.verbose = false};

TEST(Defaults, OnlyAnOptimizerThatNormalisesItsStepIsClipped) {
  Scalar model;
  torch::optim::SGD sgd(model.parameters(), 1);
  Accelerator(model, sgd, kByDefault).step(500.0, model.forward());
  EXPECT_EQ(model.value(), -500);

  torch::optim::AdamW adamw(model.parameters());
  Lion lion(model.parameters());
  SGD own_sgd(model.parameters());
  EXPECT_EQ(engine::clip_norm_for(kByDefault, *OptimizerRef(adamw)), 1);
  EXPECT_EQ(engine::clip_norm_for(kByDefault, *OptimizerRef(lion)), 1);
  EXPECT_EQ(engine::clip_norm_for(kByDefault, *OptimizerRef(own_sgd)), 0);
}

TEST(Defaults, ALossFromLabelsIsWeightedByThoseThatCount) {
  const auto plain = make_net();
  const auto net = make_net();
  const Tree whole = make_batch();
  whole[1].tensor().slice(0, 0, 3).fill_(-100);
  torch::optim::SGD plain_optimizer(plain->parameters(), 1);
  plain->loss(whole).backward();
  plain_optimizer.step();

  torch::optim::SGD optimizer(net->parameters(), 1);
  Accelerator accelerator(net, optimizer, quiet(2));
  for (const int64_t first : {0, 4}) {
    const Tree half = Tree::Dict{{"inputs", whole[0].tensor().narrow(0, first, 4)},
                                 {"labels", whole[1].tensor().narrow(0, first, 4)}};
    accelerator.step(
        half, [&](const Tree& batch) { return net->loss({batch["inputs"], batch["labels"]}); });
  }
  expect_same_weights(*net, *plain);
}

TEST(Defaults, APlainLoopsHabitsAreRefused) {
  Scalar model;
  torch::optim::SGD optimizer(model.parameters(), 1);
  Accelerator accelerator(model, optimizer, quiet(4));
  accelerator.update();
  (2 * model.weight).backward();
  EXPECT_THROW(accelerator.update(), c10::Error);

  torch::optim::AdamW adamw(model.parameters());
  for (torch::optim::Optimizer* each :
       std::to_array<torch::optim::Optimizer*>({&optimizer, &adamw})) {
    Accelerator bypassed(model, *each, quiet(4));
    const auto loop = [&] {
      for (int batch = 0; batch < 8; ++batch) {
        bypassed.backward(2 * model.weight);
        each->step();
        each->zero_grad();
      }
    };
    EXPECT_THROW(loop(), c10::Error);
  }

  torch::optim::StepLR by_epochs(optimizer, 1);
  EXPECT_THROW(Accelerator(model, optimizer, kByDefault, {.scheduler = by_epochs}),
               c10::ValueError);
}

TEST(Defaults, ASkippedUpdateLeavesBatchNormAsItWas) {
  torch::nn::BatchNorm1d norm(2);
  torch::optim::SGD optimizer(norm->parameters(), 1);
  Accelerator accelerator(norm, optimizer, kByDefault);
  accelerator.step(torch::full({3, 2}, NAN), [&](const Tree& x) { return norm(x.tensor()).sum(); });
  EXPECT_EQ(accelerator.skipped(), 1);
  EXPECT_TRUE(norm->running_var.equal(torch::ones(2)));
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 0);
}

/// It thaws its first layer into a new group after an epoch, and its F1 is the epoch's number.
struct Thawing : Trainer {
  Thawing(const std::shared_ptr<Net>& net, torch::optim::Optimizer& optimizer, TrainerConfig config,
          SchedulerRef scheduler = {})
      : Trainer({net, optimizer, kByDefault, {.scheduler = std::move(scheduler)}},
                {.train_loader = std::vector{make_batch(), make_batch()},
                 .val_loader = std::vector{make_batch()}},
                std::move(config)),
        net(net),
        optimizer(&optimizer) {
    for (const Tensor& weight : net->first->parameters()) weight.requires_grad_(false);
  }

  Tree train_step(const Tree& batch) override {
    if (torch::GradMode::is_enabled() && ++steps == fails_at) throw std::runtime_error("failed");
    return net->loss(batch);
  }

  Metrics test_end() override { return {{"f1", epoch()}}; }

  void logging(const Tree& /*step*/) override {
    if (accelerator().updates() != 2) return;
    for (const Tensor& weight : net->first->parameters()) weight.requires_grad_(true);
    optimizer->add_param_group(net->first->parameters());
    net->second->eval();
  }

  std::shared_ptr<Net> net;
  torch::optim::Optimizer* optimizer;
  int steps = 0;
  int fails_at = 0;
};

TEST(Defaults, ARunThatChangesAsItGoesIsResumedAndInterruptedExactly) {
  const auto run = [](int64_t epochs, std::optional<std::string> run_dir, int fails_at = 0) {
    auto net = make_net();
    net->dropout = 0.3;
    torch::optim::AdamW optimizer(net->second->parameters(), 1e-2);
    Thawing trainer(net, optimizer,
                    {.epochs = epochs, .run_dir = std::move(run_dir), .monitor = "val_f1"});
    trainer.fails_at = fails_at;
    if (fails_at > 0) {
      EXPECT_THROW(trainer.fit(), std::runtime_error);
    }
    trainer.fit();
    EXPECT_EQ(trainer.best().value_or(Best()).epoch, epochs);
    EXPECT_FALSE(net->second->is_training());
    return net;
  };
  const TemporaryDirectory folder;
  run(2, folder / "run");
  expect_identical_weights(*run(4, folder / "run", 2), *run(4, std::nullopt));
}

TEST(Defaults, APlateauSchedulerMustWatchTheMonitorsWay) {
  using Plateau = torch::optim::ReduceLROnPlateauScheduler;
  const auto fit = [](Plateau::SchedulerMode mode) {
    const auto net = make_net();
    torch::optim::AdamW optimizer(net->second->parameters());
    Plateau plateau(optimizer, mode);
    return Thawing(net, optimizer, {.max_updates = 1, .monitor = "val_f1"}, plateau).fit();
  };
  EXPECT_THROW(fit(Plateau::min), c10::ValueError);
  EXPECT_EQ(fit(Plateau::max)["val_f1"], std::vector<double>{0});
}

}  // namespace
}  // namespace stoker
