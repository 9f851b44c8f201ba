#pragma once

// A small GPT. Its weights have the names of those in examples/python/gpt.py.

#include <stoker/core/errors.h>
#include <stoker/stoker.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace example {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int64_t kContext = 64;
constexpr int64_t kWidth = 128;
constexpr int64_t kHeads = 4;
constexpr int64_t kLayers = 4;

inline nn::LayerNorm make_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

struct Block : nn::Module {
  Tensor forward(Tensor x) {
    const Tensor parts = qkv(norm(x)).unflatten(-1, {3, kHeads, -1}).permute({2, 0, 3, 1, 4});
    const Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                             /*is_causal=*/true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + mlp->forward(x);
  }

  nn::LayerNorm norm = register_module("norm", make_norm());
  nn::Linear qkv = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear out = register_module("out", nn::Linear(kWidth, kWidth));
  nn::Sequential mlp =
      register_module("mlp", nn::Sequential(make_norm(), nn::Linear(kWidth, 4 * kWidth), nn::GELU(),
                                            nn::Linear(4 * kWidth, kWidth)));
};

struct Gpt : nn::Module {
  explicit Gpt(int64_t vocabulary)
      : characters(register_module("characters", nn::Embedding(vocabulary, kWidth))),
        head(register_module("head", nn::Linear(kWidth, vocabulary))) {
    for (int64_t i = 0; i < kLayers; ++i) body->push_back(std::make_shared<Block>());
    body->push_back(make_norm());
  }

  Tensor forward(const Tensor& ids) {
    return head(body->forward(characters(ids) + positions.slice(0, 0, ids.size(1))));
  }

  /// The batch is of characters, and of those that follow them.
  Tensor loss(const stoker::Tree& batch) {
    return torch::cross_entropy_loss(forward(batch[0]).flatten(0, 1), batch[1].tensor().flatten());
  }

  nn::Embedding characters;
  Tensor positions = register_parameter("positions", torch::randn({kContext, kWidth}));
  nn::Sequential body = register_module("body", nn::Sequential());
  nn::Linear head;
};

inline Tensor read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read '", path, "'");
  const std::vector<uint8_t> text{std::istreambuf_iterator<char>(file), {}};
  TORCH_CHECK(std::ssize(text) >= 20 * kContext, path, " must have ", 20 * kContext,
              " bytes or more");
  return torch::tensor(text, torch::kLong);
}

inline stoker::Tree random_batch(const Tensor& ids, int64_t rows) {
  const Tensor starts = torch::randint(ids.size(0) - kContext, {rows, 1}, torch::kLong);
  const Tensor windows = ids.take(starts + torch::arange(kContext + 1));
  return {windows.slice(1, 0, kContext), windows.slice(1, 1)};
}

/// The exit status of `program`, which says whether it succeeded.
inline int status_of(const std::function<bool()>& program) {
  try {
    return program() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << stoker::message_of(error) << '\n';
    return 1;
  }
}

}  // namespace example
