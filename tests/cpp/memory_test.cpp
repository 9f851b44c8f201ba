#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>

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
    const int64_t before = runtime::pool::stats().live_bytes;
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

TEST(Memory, AModelsBytesAndTheMachines) {
  EXPECT_EQ(estimate_model_memory(make_net()), 4 * (13 * 33 + 34 * 5 + 3));
  EXPECT_GT(detect_memory().available_ram_bytes, 0);
}

}  // namespace
}  // namespace stoker
