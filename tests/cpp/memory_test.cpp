#include <ATen/CPUGeneratorImpl.h>
#include <sys/wait.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/optim/adamw.h>
#include <unistd.h>

#include "stoker/allocator/pool.h"
#include "stoker/core/worker.h"
#include "stoker/dispatch/scope.h"
#include "support.h"

namespace stoker {
namespace {

struct Layer : torch::nn::Module {
  Tensor forward(const Tensor& x, const Tensor& gain) {
    calls += 1;
    const Tensor hidden = torch::dropout(torch::gelu(norm(up(x))), 0.3, true);
    return x + down(hidden) * gain / calls.item<double>();
  }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(12, 256));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(256));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(256, 12));
  Tensor calls = register_buffer("calls", torch::zeros({}));
};

/// Its first block is used twice, and its input needs no gradient.
struct Stack : torch::nn::Module {
  Stack() {
    torch::manual_seed(0);
    for (int i = 0; i < 6; ++i)
      layers.push_back(register_module(std::to_string(i), std::make_shared<Layer>()));
  }

  Tensor loss(Tensor x) {
    for (const auto& layer : layers) x = block(layer, x, torch::rand(12));
    return block(layers[0], x, torch::ones(12)).square().mean();
  }

  std::vector<std::shared_ptr<Layer>> layers;
};

struct Trained {
  Trained(bool recomputes, const char* dtype) {
    SGD optimizer(model.parameters(), {.lr = 0.1});
    Accelerator accelerator(
        model, optimizer, {.dtype = dtype, .gradient_checkpointing = recomputes, .verbose = false});
    MemoryTracker tracker;
    tracker.start();
    const int64_t before = allocator::pool::stats().live_bytes;
    for (int step = 0; step < 3; ++step) {
      accelerator.step(torch::randn({1024, 12}),
                       [&](const Tree& batch) { return model.loss(batch); });
    }
    growth = tracker.stop().peak_bytes - before;
    next_draw = torch::rand(4);
  }

  Stack model;
  int64_t growth;
  Tensor next_draw;
};

TEST(Recomputation, MarkedBlocksTrainExactlyAsPlainOnesInLessMemory) {
  for (const char* dtype : {"fp32", "bf16"}) {
    Trained plain(/*recomputes=*/false, dtype);
    Trained ours(/*recomputes=*/true, dtype);
    const State expected = ModelRef(plain.model)->state_dict();
    for (const auto& [name, tensor] : ModelRef(ours.model)->state_dict().named_tensors()) {
      EXPECT_TRUE(tensor.equal(expected[name].tensor())) << name << " in " << dtype;
    }
    EXPECT_TRUE(ours.next_draw.equal(plain.next_draw));
    EXPECT_LT(ours.growth, plain.growth * 0.4);
  }
}

TEST(Recomputation, ServesASecondBackwardAndSecondDerivatives) {
  Scalar scalar;
  const Tensor x = torch::tensor({0.5, 2.0}, torch::requires_grad());
  const Tensor y =
      recomputed(scalar, [](const Tree& in) { return in.tensor().sin().exp(); }, x).tensor().sum();
  const Tensor slope = torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0];
  EXPECT_TRUE(slope.allclose(x.cos() * x.sin().exp()));
  const Tensor bend = torch::autograd::grad({slope.sum()}, {x})[0];
  EXPECT_TRUE(bend.allclose((x.cos().square() - x.sin()) * x.sin().exp()));
}

TEST(Recomputation, NoticesWhatWouldMakeItsGradientsWrong) {
  Scalar scalar;
  const Tensor x = torch::ones(3, torch::requires_grad());
  const auto backward = [&](const BlockFunction& forward) {
    recomputed(scalar, forward, x * 1).tensor().sum().backward();
  };
  EXPECT_THROW(backward([](const Tree& in) { return in.tensor().mul_(2).sin(); }), c10::Error);
  EXPECT_THROW(backward([](const Tree& in) { return in.tensor().exp().add_(1); }), c10::Error);
  EXPECT_THROW(
      backward([calls = 0](const Tree& in) mutable { return in.tensor().repeat(++calls).sin(); }),
      c10::Error);
}

TEST(Recomputation, RepeatsItsOwnDrawsAndWritesAndLeavesThemOnce) {
  const auto run = [](bool recomputes) {
    Scalar scalar;
    at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
    const Tensor codes = torch::ones(400'000);
    const Tensor x = torch::ones(5, torch::requires_grad());
    const BlockFunction forward = [=](const Tree& in) {
      const Tensor y = in.tensor() * torch::rand({5}, generator) * codes.slice(0, 0, 5).clone();
      codes.mul_(0.5);
      return y.sin();
    };
    Tree y = x;
    for (int i = 0; i < 2; ++i) y = recomputes ? recomputed(scalar, forward, y) : forward(y);
    y.tensor().sum().backward();
    return torch::cat({x.grad(), codes, torch::rand({5}, generator)});
  };
  EXPECT_TRUE(run(true).equal(run(false)));
}

TEST(Worker, AForkedChildIsToldThatItsParentsJobsAreNotItsOwn) {
  Worker worker;
  std::promise<void> release;
  const std::future<void> released = release.get_future();
  const std::future<void> running = worker.post([&] { released.wait(); });
  std::future<void> queued = worker.post([] {});
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    running.wait();
    worker.post([] {}).get();
    try {
      queued.get();
    } catch (const std::runtime_error&) {
      _exit(0);
    }
    _exit(1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  release.set_value();
  queued.get();
  EXPECT_EQ(status, 0);
}

TEST(Memory, AModelsBytesAndTheMachines) {
  EXPECT_EQ(estimate_model_memory(make_net()), 4 * (13 * 33 + 34 * 5 + 3));
  const auto machine = detect_memory();
  EXPECT_EQ(machine.ram_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE));
  EXPECT_GT(machine.available_ram_bytes, 0);
  EXPECT_LE(machine.available_ram_bytes, machine.ram_bytes);
}

/// Whose weights dominate on a few rows, and whose activations do on many.
struct Deep : torch::nn::Module {
  Deep() {
    torch::manual_seed(0);
    for (int i = 0; i < 12; ++i) {
      torch::nn::Sequential layer(torch::nn::Linear(64, 512), torch::nn::GELU(),
                                  torch::nn::Dropout(0.1), torch::nn::Linear(512, 64));
      layers.emplace_back(register_module(std::to_string(i), layer));
    }
  }

  Tensor loss(Tensor x) {
    for (const auto& layer : layers) x = x + block(layer, x);
    return x.square().mean();
  }

  std::vector<torch::nn::Sequential> layers;
};

struct Budgeted {
  Budgeted(const OptionValue& budget, const std::vector<int64_t>& rows) {
    torch::optim::AdamW optimizer(model.parameters());
    Accelerator accelerator(
        model, optimizer,
        {.dtype = "fp32", .grad_accum_steps = 2, .memory_budget = budget, .verbose = false});
    for (const int64_t count : rows) {
      accelerator.step(torch::randn({count, 64}), [&](const Tree& x) { return model.loss(x); });
    }
    if (accelerator.plan()) plan = *accelerator.plan();
    report = accelerator.report().text();
  }

  void expect_weights_of(Budgeted& other) {
    const std::vector<Tensor> ours = model.parameters();
    const std::vector<Tensor> theirs = other.model.parameters();
    for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(torch::equal(ours[i], theirs[i]));
  }

  Deep model;
  TrainingPlan plan;
  std::string report;
};

TEST(Budget, OffloadsAndRecoversWithoutChangingABit) {
  const std::vector<int64_t> rows{8, 8, 8, 256, 8, 8};
  Budgeted plain({}, rows);
  Budgeted tight("5MiB", rows);
  tight.expect_weights_of(plain);
  EXPECT_TRUE(tight.plan.offload_weights);
  EXPECT_NE(tight.report.find("out of memory once"), std::string::npos) << tight.report;
}

TEST(Budget, RecomputesMarkedBlocks) {
  Budgeted plain({}, {1024, 1024});
  Budgeted tight("40MiB", {1024, 1024});
  tight.expect_weights_of(plain);
  EXPECT_GT(tight.plan.recomputed_blocks, 0);
  EXPECT_LT(tight.plan.recomputed_blocks, 12);
  EXPECT_THROW(Budgeted("1MiB", {1024}), c10::ValueError);
}

TEST(Budget, MeasuringLeavesAnotherNetworkAloneAndEvaluationFits) {
  torch::nn::Linear model(8, 1024);
  torch::nn::BatchNorm1d other(8);
  SGD optimizer(model->parameters(), {.lr = 0.1});
  Accelerator accelerator(model, optimizer,
                          {.dtype = "fp32", .memory_budget = "2MiB", .verbose = false});
  const auto forward = [&](const Tree& x) { return model(other(x.tensor())).square().mean(); };
  accelerator.step(torch::randn({4, 8}), forward);
  EXPECT_EQ(other->num_batches_tracked.item<int64_t>(), 1);

  const Tensor large = torch::randn({1024, 8});
  const Tensor loss = accelerator.evaluate(large, forward).tensor();
  EXPECT_EQ(other->num_batches_tracked.item<int64_t>(), 2);
  EXPECT_TRUE(loss.allclose(forward(large), 1e-4));
}

TEST(Plan, PredictsThePeakAndFindsTheBatchThatFits) {
  dispatch::install_pool();
  const int64_t before = allocator::pool::stats().live_bytes;
  Deep model;
  FusedAdamW optimizer(model.parameters());
  const auto forward = [&](const Tree& x) { return model.loss(x); };
  const auto make = [](int64_t rows) { return torch::randn({rows, 64}); };
  const PlanOptions options{.budget = "50MiB", .config = {.dtype = "fp32", .verbose = false}};
  const Tree batch = make(find_batch_size(model, optimizer, make, forward, options));
  const TrainingPlan predicted = plan(model, optimizer, batch, forward, options);
  EXPECT_FALSE(predicted.gradient_checkpointing());

  Accelerator accelerator(model, optimizer, options.config);
  accelerator.step(batch, forward);
  allocator::pool::reset_peak();
  accelerator.step(batch, forward);
  const auto peak = static_cast<double>(allocator::pool::stats().peak_bytes - before);
  EXPECT_NEAR(static_cast<double>(predicted.peak_bytes()), peak, peak * 0.03);
  EXPECT_NEAR(peak, 49 << 20, 1 << 20);
}

TEST(Offload, AModelAndAStore) {
  const Tensor inputs = torch::randn({8, 64});
  Deep plain;
  plain.loss(inputs).backward();
  Deep model;
  RAMVRAMModel offloaded(model, {.device = torch::kCPU, .budget = "1MiB"});
  offloaded.run([&](const Tree& x) { return model.loss(x); }, inputs).tensor().backward();
  EXPECT_TRUE(torch::equal(model.parameters()[0].grad(), plain.parameters()[0].grad()));
  EXPECT_GT(offloaded.traffic().to_device_bytes, estimate_model_memory(model));

  RAMVRAM store({.device = torch::kCPU, .budget = int64_t{3000}});
  const int64_t first = store.store(inputs);
  store.store(inputs + 1);
  EXPECT_EQ(store.stats().offloaded, 1);
  EXPECT_TRUE(torch::equal(store.get(first), inputs));
  EXPECT_THROW(store.get(77), c10::IndexError);
}

}  // namespace
}  // namespace stoker
