#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "stoker/checkpoint/shards.h"
#include "stoker/core/random.h"
#include "stoker/data/cursor.h"
#include "stoker/io/checksum.h"
#include "support.h"

namespace stoker {
namespace {

using MakeOptimizer =
    std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<Tensor>&)>;

template <class Kind>
MakeOptimizer maker(const auto&... options) {
  return [=](const std::vector<Tensor>& parameters) {
    return std::make_unique<Kind>(parameters, options...);
  };
}

struct Job {
  Job(const MakeOptimizer& make, const BatchesRef& loader, const char* dtype = "fp32")
      : optimizer(make(net->parameters())),
        scheduler(*optimizer, 3, 0.5),
        accelerator(net, *optimizer,
                    {.dtype = dtype,
                     .grad_accum_steps = 2,
                     .scheduler_interval = "update",
                     .verbose = false},
                    {.scheduler = scheduler, .ema = &ema, .loader = loader}) {
    net->dropout = 0.3;
  }

  void train(int batches) {
    while (batches > 0) {
      for (const Tree& batch : accelerator.dataloader()) {
        accelerator.step(batch, [&](const Tree& moved) { return net->loss(moved); });
        if (--batches == 0) break;
      }
    }
  }

  std::shared_ptr<Net> net = make_net();
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  torch::optim::StepLR scheduler;
  EMA ema{net, 0.9};
  Accelerator accelerator;
};

/// Stops mid-window in the second epoch, with 5 batches to each.
void expect_exact_resume(const MakeOptimizer& make, const std::function<BatchesRef()>& loader,
                         const char* dtype = "fp32") {
  const TemporaryDirectory directory;
  Job whole(make, loader(), dtype);
  whole.train(17);
  Job first(make, loader(), dtype);
  first.train(8);
  first.accelerator.save(directory / "saved");
  Job second(make, loader(), dtype);
  second.accelerator.load(directory / "saved");
  second.train(9);
  expect_identical_weights(*second.net, *whole.net);
  EXPECT_EQ(second.accelerator.updates(), 10);
  EXPECT_TRUE(
      second.ema.state_dict().averages[1].second.equal(whole.ema.state_dict().averages[1].second));
}

const Tree& samples() {
  static const Tree samples = make_batch(37);
  return samples;
}

TEST(Checkpoint, EveryKindOfOptimizerResumesBitForBit) {
  namespace optim = torch::optim;
  const auto loader = [] { return tensor_batches(samples(), {.batch_size = 8, .shuffle = true}); };
  for (const MakeOptimizer& make :
       {maker<optim::Adam>(optim::AdamOptions(1e-2).amsgrad(true)),
        maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)), maker<optim::RMSprop>(1e-2),
        maker<optim::Adagrad>(0.1), maker<FusedAdamW>(), maker<Adafactor>(), maker<Muon>()}) {
    expect_exact_resume(make, loader);
  }
  expect_exact_resume(maker<optim::SGD>(0.1), loader, "p=bf16");
  expect_exact_resume(maker<FusedAdamW>(), loader, "fp16");
}

struct Noisy : torch::data::datasets::Dataset<Noisy> {
  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {samples()[0].tensor()[row] + torch::randn(12), samples()[1].tensor()[row]};
  }
  std::optional<size_t> size() const override { return 37; }
};

BatchesRef augmented(int64_t workers) {
  const auto fetch = [](const Tensor& indices, const at::Generator& random) -> Tree {
    const Tensor inputs = samples()[0].tensor().index_select(0, indices);
    return {inputs + torch::randn(inputs.sizes(), random),
            samples()[1].tensor().index_select(0, indices)};
  };
  return sample_batches(37, fetch, {.batch_size = 8, .shuffle = true, .num_workers = workers});
}

TEST(Checkpoint, EveryKindOfLoaderResumesBitForBit) {
  samples();
  const std::vector<Tree> listed{make_batch(), make_batch(), make_batch(), make_batch(),
                                 make_batch()};
  const auto libtorchs =
      torch::data::make_data_loader(Noisy().map(torch::data::transforms::Stack<>()), 8);
  expect_exact_resume(maker<Lion>(), [&] { return BatchesRef(listed); });
  expect_exact_resume(maker<Lion>(), [] { return augmented(2); });
  expect_exact_resume(maker<Lion>(), [&] { return stream_batches(*libtorchs); });
}

TEST(Checkpoint, AFrozenBaseIsSharedAndAnotherRefused) {
  const TemporaryDirectory folder;
  const auto fit = [&](int64_t epochs, double scale) {
    torch::manual_seed(0);
    torch::nn::Sequential model(torch::nn::Linear(12, 2000), torch::nn::Linear(2000, 1));
    for (const Tensor& frozen : model[0]->parameters()) frozen.requires_grad_(false).mul_(scale);
    Lion optimizer(model->parameters());
    // A Sequential erases its argument's type, and still takes a leaf for a tensor.
    const auto loss = [&](const Tree& batch) { return model->forward(batch[0]).square().mean(); };
    Trainer({model, optimizer, quiet()},
            {.train_loader = std::vector<Tree>{make_batch()}, .forward_fn = loss},
            {.epochs = epochs, .run_dir = folder / "run"})
        .fit();
  };
  fit(1, 1);
  fit(2, 1);
  EXPECT_TRUE(
      std::filesystem::equivalent(folder / "run/checkpoints/update-00000001/frozen.safetensors",
                                  folder / "run/checkpoints/update-00000002/frozen.safetensors"));
  EXPECT_THROW(fit(3, 2), c10::ValueError);
}

TEST(Data, BatchesDoNotDependOnTheNumberOfWorkers) {
  samples();
  Job alone(maker<Lion>(), augmented(0));
  alone.train(12);
  Job helped(maker<Lion>(), augmented(2));
  helped.train(12);
  expect_identical_weights(*helped.net, *alone.net);
}

TEST(Data, AStreamDrawsInTurnWithTrainingAndIsTakenUpAgain) {
  // A random walk, so that each batch depends on every draw before it.
  const auto open = []() -> NextBatch {
    return [sum = torch::zeros(3)]() mutable -> std::optional<Tree> {
      return Tree(sum = sum + torch::randn(3));
    };
  };
  const auto read = [](const NextBatch& next, int count) {
    std::vector<Tensor> seen;
    while (count-- > 0) seen.push_back(next().value().tensor() + torch::randn(1001).sum());
    return torch::stack(seen);
  };
  torch::manual_seed(0);
  const Tensor plain = read(open(), 9);

  torch::manual_seed(0);
  data::Cursor cursor;
  cursor.attach(stream_batches(open), {});
  const auto next = [&] { return cursor.next(); };
  EXPECT_TRUE(read(next, 5).equal(plain.narrow(0, 0, 5)));
  const State place = cursor.state_dict();
  run_and_restore(global_generators(at::kCPU, std::make_shared<Host>()), [&] { read(next, 2); });
  cursor.load_state_dict(place);
  EXPECT_TRUE(read(next, 4).equal(plain.narrow(0, 5, 4)));
}

TEST(Data, AWorkersErrorReachesTheLoop) {
  const auto fail = [](const Tensor& /*indices*/, const at::Generator& /*random*/) -> Tree {
    throw std::out_of_range("no such sample");
  };
  Job job(maker<Lion>(), sample_batches(9, fail, {.num_workers = 2}));
  EXPECT_THROW(job.train(1), std::out_of_range);
  EXPECT_THROW(tensor_batches({torch::ones(3), torch::ones(4)}, {}), c10::ValueError);
}

TEST(Checkpoint, AnotherOptimizersIsRefusedWithNothingChanged) {
  const TemporaryDirectory directory;
  Job saved(maker<Lion>(), augmented(0));
  saved.train(8);
  saved.accelerator.save(directory / "saved", /*background=*/true);
  Job other(maker<FusedAdamW>(), augmented(0));
  EXPECT_THROW(other.accelerator.load(directory / "saved"), c10::ValueError);
  EXPECT_THROW(other.accelerator.load(directory / "absent"), FileError);
  expect_identical_weights(*other.net, *make_net());
  EXPECT_EQ(other.optimizer->param_groups()[0].options().get_lr(), 1e-3);
}

TEST(Checkpoint, ASecondAcceleratorCanBeRegistered) {
  const TemporaryDirectory directory;
  Job main(maker<Lion>(), augmented(0));
  Job side(maker<Lion>(), augmented(0));
  main.accelerator.register_state("side", side.accelerator);
  main.accelerator.save(directory / "saved");
  side.train(4);
  main.accelerator.load(directory / "saved");
  EXPECT_EQ(side.accelerator.updates(), 0);
  expect_identical_weights(*side.net, *make_net());
}

TEST(Shards, MustFillTheirTensor) {
  const Tensor whole = torch::arange(8.0).view({2, 4});
  const Tensor left = whole.narrow(1, 0, 2);
  const Tensor right = whole.narrow(1, 2, 2);
  const auto beside_left = [&](const Tensor& values, int64_t column) {
    const checkpoint::WithoutShards first(checkpoint::Shard{left, {0, 0}, {2, 4}, true}.state(),
                                          true);
    const checkpoint::WithoutShards second(
        checkpoint::Shard{values, {0, column}, {2, 4}, true}.state(), true);
    return checkpoint::with_whole_tensors(first.rest, {State(first.own), State(second.own)});
  };
  EXPECT_TRUE(beside_left(right, 2).tensor().equal(whole));
  EXPECT_THROW(beside_left(right, 1), c10::ValueError);
  EXPECT_THROW(beside_left(right, 3), c10::ValueError);
  EXPECT_THROW(beside_left(right.narrow(0, 0, 1), 2), c10::ValueError);
  EXPECT_THROW(beside_left(right.to(torch::kHalf), 2), c10::ValueError);
}

TEST(Checksums, MatchThePublishedValues) {
  EXPECT_EQ(io::crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(io::crc32("123456789"), 0xcbf43926);
  EXPECT_EQ(io::crc32c("56789", io::crc32c("1234")), 0xe3069283);
}

}  // namespace
}  // namespace stoker
