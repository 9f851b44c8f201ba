#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/sgd.h>

#include <csignal>

#include "support.h"

namespace stoker {
namespace {

std::vector<Tree> some_batches() {
  torch::manual_seed(1);
  return {make_batch(), make_batch(), make_batch(3)};
}

TEST(Trainer, TrainsAsAPlainLoopAndWeighsValidationByCount) {
  const std::vector<Tree> batches = some_batches();
  const auto plain = make_net();
  torch::optim::AdamW plain_optimizer(plain->parameters(), 1e-2);
  for (int step = 0; step < 6; ++step) {
    plain_optimizer.zero_grad();
    plain->loss(batches[step % 3]).backward();
    plain_optimizer.step();
  }
  double total = 0;
  for (const Tree& batch : batches)
    total += plain->loss(batch).item<double>() * batch.leading_size();

  const auto net = make_net();
  torch::optim::AdamW optimizer(net->parameters(), 1e-2);
  Trainer trainer(
      {net, optimizer, quiet()},
      {.train_loader = batches,
       .val_loader = batches,
       .forward_fn =
           [&](const Tree& batch) { return net->second(torch::gelu(net->first(batch[0]))); },
       .loss_fn = [](const Tree& output,
                     const Tree& batch) { return torch::cross_entropy_loss(output, batch[1]); },
       .metric_fn = [](const Tree& /*output*/,
                       const Tree& batch) { return Tree::Dict{{"rows", batch.leading_size()}}; }},
      {.epochs = 2});
  History history = trainer.fit();
  expect_same_weights(*net, *plain);
  ASSERT_EQ(history["val_loss"].size(), 2);
  EXPECT_NEAR(history["val_loss"][1], total / 19, 1e-5);
  EXPECT_NEAR(history["val_rows"][1], (64 + 64 + 9) / 19.0, 1e-12);
  EXPECT_EQ(trainer.inference(batches)[2].tensor().sizes(), at::IntArrayRef({3, 5}));
}

/// Its validation loss follows a script, and it raises SIGTERM at one update.
struct Scripted : Trainer {
  Scripted(const std::shared_ptr<Net>& net, torch::optim::Optimizer& optimizer,
           SchedulerRef scheduler, TrainerConfig config)
      : Trainer({net, optimizer, quiet(), {.scheduler = std::move(scheduler)}},
                {.train_loader = some_batches(), .val_loader = some_batches()}, std::move(config)),
        net(net) {
    net->dropout = 0.3;
  }

  Tree train_step(const Tree& batch) override { return net->loss(batch); }

  Tree test_step(const Tree& /*batch*/) override {
    return Tree::Dict{{"loss", std::abs(static_cast<double>(epoch()) - 2)}};
  }

  void logging(const Tree& /*step*/) override {
    if (accelerator().updates() == signal_at) raise(SIGTERM);
  }

  std::shared_ptr<Net> net;
  int64_t signal_at = -1;
};

struct Counter : AddOn {
  void on_attach(Trainer& trainer) override { trainer.register_state("counter", *this); }

  Tree run_batch(Trainer& /*trainer*/, const Tree& batch,
                 c10::function_ref<Tree(const Tree&)> inner) override {
    ++batches;
    return inner(batch);
  }

  State state_dict() const { return batches; }
  void load_state_dict(const State& state) { batches = state.count(); }

  int64_t batches = 0;
};

struct Script {
  explicit Script(const std::string& run_dir)
      : trainer(net, optimizer, plateau,
                {.epochs = 20, .run_dir = run_dir, .early_stopping_patience = 5}) {
    trainer.add_on(counter);
    trainer.add_on(std::make_shared<StateManager>(run_dir + "/best", "safetensor"));
  }

  using Plateau = torch::optim::ReduceLROnPlateauScheduler;
  std::shared_ptr<Net> net = make_net();
  FusedAdamW optimizer{net->parameters()};
  Plateau plateau{optimizer, Plateau::min, 0.5, /*patience=*/2};
  std::shared_ptr<Counter> counter = std::make_shared<Counter>();
  Scripted trainer;
};

TEST(Trainer, SavesOnSigtermAndResumesWithPlateauPatienceAndAddOns) {
  const TemporaryDirectory directory;
  Script whole(directory / "whole");
  History history = whole.trainer.fit();
  EXPECT_EQ(history["lr"], std::vector({1e-3, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3, 5e-4, 5e-4}));

  Script first(directory / "cut");
  first.trainer.signal_at = 14;
  EXPECT_THROW(first.trainer.fit(), Stopped);
  Script second(directory / "cut");
  EXPECT_EQ(second.trainer.fit(), history);
  EXPECT_EQ(second.counter->batches, 24);
  expect_identical_weights(*second.net, *whole.net);

  EXPECT_EQ(second.trainer.best().value_or(Best()).epoch, 3);
  second.trainer.load_best();
  EXPECT_EQ(load_weights(whole.net, directory / "whole/best/model.safetensors").text(),
            "all keys matched");
  expect_identical_weights(*second.net, *whole.net);
}

TEST(Trainer, ResumesALongHistoryFromTheCheckpointAlone) {
  const TemporaryDirectory directory;
  const auto losses_of = [&](int64_t epochs) {
    const auto scalar = std::make_shared<Scalar>();
    torch::optim::SGD optimizer(scalar->parameters(), 1);
    Trainer trainer({scalar, optimizer, quiet()},
                    {.train_loader = std::vector<Tree>{1.0}, .forward_fn = scalar->forward()},
                    {.epochs = epochs,
                     .run_dir = directory / "run",
                     .save_every = 100,
                     .keep_last = 1,
                     .min_delta = 1e9});
    return trainer.fit()["train_loss"];
  };
  losses_of(1000);
  EXPECT_TRUE(
      std::filesystem::exists(directory / "run/checkpoints/update-00001000/sealed.safetensors"));
  std::vector<double> falling;
  falling.reserve(1100);
  for (int epoch = 0; epoch < 1100; ++epoch) falling.push_back(-epoch);
  EXPECT_EQ(losses_of(1100), falling);
}

TEST(Trainer, RefusesWhatItCannotDo) {
  const auto net = make_net();
  Lion optimizer(net->parameters());
  EXPECT_THROW(Trainer({net, optimizer, quiet()}, {}, {.save_every = 5}), c10::ValueError);
  Trainer trainer({net, optimizer, quiet()}, {});
  EXPECT_THROW(trainer.fit(), c10::ValueError);
  EXPECT_THROW(trainer.run(1, some_batches()), c10::ValueError);
  EXPECT_THROW(trainer.load_best(), c10::ValueError);
}

}  // namespace
}  // namespace stoker
