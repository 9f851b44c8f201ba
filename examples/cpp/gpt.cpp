// Trains a small byte-level GPT on a text file:  gpt TEXT_FILE [UPDATES]

#include <stoker/stoker.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <string>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int64_t kContext = 64;
constexpr int64_t kWidth = 128;
constexpr int64_t kHeads = 4;
constexpr int64_t kLayers = 4;
constexpr int64_t kBatch = 16;
constexpr int64_t kBytes = 256;

nn::LayerNorm make_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

struct Block : nn::Module {
  Tensor forward(Tensor x) {
    const Tensor parts = qkv(norm1(x)).unflatten(-1, {3, kHeads, -1}).permute({2, 0, 3, 1, 4});
    const Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                             /*is_causal=*/true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }

  nn::LayerNorm norm1 = register_module("norm1", make_norm());
  nn::LayerNorm norm2 = register_module("norm2", make_norm());
  nn::Linear qkv = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear out = register_module("out", nn::Linear(kWidth, kWidth));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(4 * kWidth, kWidth));
};

struct Gpt : nn::Module {
  Gpt() {
    for (int64_t i = 0; i < kLayers; ++i) {
      blocks.push_back(register_module("block" + std::to_string(i), std::make_shared<Block>()));
    }
  }

  Tensor forward(const Tensor& ids) {
    Tensor x = bytes(ids) + positions.slice(0, 0, ids.size(1));
    for (const auto& block : blocks) x = block->forward(x);
    return head(norm(x));
  }

  nn::Embedding bytes = register_module("bytes", nn::Embedding(kBytes, kWidth));
  Tensor positions = register_parameter("positions", torch::randn({kContext, kWidth}));
  std::vector<std::shared_ptr<Block>> blocks;
  nn::LayerNorm norm = register_module("norm", make_norm());
  nn::Linear head = register_module("head", nn::Linear(kWidth, kBytes));
};

Tensor next_byte_loss(const std::shared_ptr<Gpt>& model, const stoker::Tree& batch) {
  return torch::cross_entropy_loss(model->forward(batch[0]).flatten(0, 1),
                                   batch[1].tensor().flatten());
}

Tensor read_bytes(const char* path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const std::vector<uint8_t> text{std::istreambuf_iterator<char>(file), {}};
  TORCH_CHECK(std::ssize(text) > kContext, path, " must have more than ", kContext, " bytes");
  return torch::tensor(text, torch::kLong);
}

stoker::Tree random_batch(const Tensor& ids) {
  const Tensor starts = torch::randint(ids.size(0) - kContext, {kBatch, 1}, torch::kLong);
  const Tensor windows = ids.take(starts + torch::arange(kContext + 1));
  return {windows.slice(1, 0, kContext), windows.slice(1, 1)};
}

std::string generate(Gpt& model, Tensor ids, int length) {
  const torch::NoGradGuard no_grad;
  std::string text;
  for (int i = 0; i < length; ++i) {
    const Tensor next = (model.forward(ids).select(1, -1) / 0.7).softmax(-1).multinomial(1);
    text += static_cast<char>(next.item<int64_t>());
    ids = torch::cat({ids, next}, 1).slice(1, -kContext);
  }
  return text;
}

bool run(const char* path, int updates) {
  torch::manual_seed(0);
  const Tensor ids = read_bytes(path);
  const auto make_model = [] { return std::make_shared<Gpt>(); };
  const auto make_optimizer = [](const std::vector<Tensor>& parameters) {
    return torch::optim::AdamW(parameters, 2e-3);
  };

  const auto model = make_model();
  auto optimizer = make_optimizer(model->parameters());
  stoker::Accelerator accelerator(model, optimizer);
  for (int update = 1; update <= updates; ++update) {
    const Tensor loss = accelerator.step(
        random_batch(ids), [&](const stoker::Tree& batch) { return next_byte_loss(model, batch); });
    if (update == 1 || update % std::max(1, updates / 10) == 0) {
      std::cout << "update " << std::setw(5) << update << "  loss " << loss.item<float>() << '\n'
                << std::flush;
    }
  }

  {
    const auto scope = accelerator.scope();
    const Tensor prompt = ids.slice(0, 0, 16).unsqueeze(0).to(accelerator.device());
    std::cout << "\nA sample of what it writes:\n\n" << generate(*model, prompt, 400) << "\n\n";
  }
  const std::vector<stoker::Tree> batches{random_batch(ids), random_batch(ids), random_batch(ids)};
  return stoker::verify(make_model, make_optimizer, batches, next_byte_loss).ok;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: gpt TEXT_FILE [UPDATES]\n";
    return 2;
  }
  try {
    return run(argv[1], argc == 3 ? std::stoi(argv[2]) : 1500) ? 0 : 1;
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
