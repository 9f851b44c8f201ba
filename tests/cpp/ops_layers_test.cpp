// LibTorch's own modules reach the same kernels as Python's.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <string>
#include <vector>

#include "support.h"

namespace stoker {
namespace {

struct Tagger : torch::nn::Module {
  Tensor loss(const Tensor& ids) {
    const Tensor states = std::get<0>(lstm(words(ids)));
    return std::get<0>(gru(states)).sin().sum();
  }

  torch::nn::Embedding words = register_module("words", torch::nn::Embedding(9000, 32));
  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM(32, 24));
  torch::nn::GRU gru = register_module("gru", torch::nn::GRU(24, 20));
};

struct Stem : torch::nn::Module {
  Tensor loss(const Tensor& images) {
    return torch::silu(norm(conv(images.to(conv->weight.scalar_type())))).sin().sum();
  }

  torch::nn::Conv2d conv = register_module(
      "conv", torch::nn::Conv2d(torch::nn::Conv2dOptions(3, 16, 3).stride(2).bias(false)));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(16));
};

template <class Network>
void expect_float64s_gradients(const Tensor& batch, const std::vector<std::string>& routed) {
  const auto made = [] {
    torch::manual_seed(0);
    return std::make_shared<Network>();
  };
  const auto exact = made();
  exact->to(torch::kDouble);
  exact->loss(batch).backward();

  const auto model = made();
  torch::optim::SGD optimizer(model->parameters(), 1);
  Accelerator accelerator(model, optimizer, quiet(/*window=*/2));
  {
    const auto scope = accelerator.scope();
    model->loss(batch).backward();
  }
  for (const auto& named : model->named_parameters()) {
    const Tensor wanted = exact->named_parameters()[named.key()].grad();
    EXPECT_LE((named.value().grad() - wanted).abs().max().template item<double>(),
              5e-6 * wanted.abs().max().item<double>())
        << named.key();
  }
  const Report report = accelerator.report();
  for (const std::string& op : routed) {
    EXPECT_TRUE(std::ranges::any_of(report.ops, [&](const auto& use) {
      return use.op == op && use.taken > 0;
    })) << op;
  }
}

TEST(Layers, EmbeddingsAndRecurrentLayersMatchFloat64) {
  torch::manual_seed(1);
  expect_float64s_gradients<Tagger>(torch::randint(9000, {7, 5}, torch::kLong),
                                    {"embedding", "lstm", "gru"});
}

TEST(Layers, ANormWithItsActivationMatchesFloat64) {
  torch::manual_seed(1);
  expect_float64s_gradients<Stem>(torch::randn({4, 3, 17, 17}), {"norm_activation"});
}

}  // namespace
}  // namespace stoker
