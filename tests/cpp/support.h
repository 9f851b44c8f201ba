#pragma once

#include <gtest/gtest.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <cstdlib>

#include "stoker/stoker.h"

namespace stoker {

using torch::Tensor;

struct Net : torch::nn::Module {
  Tensor loss(const Tree& batch) {
    const Tensor hidden = torch::dropout(torch::gelu(first(batch[0])), dropout, true);
    return torch::cross_entropy_loss(second(hidden), batch[1]);
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(12, 33));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(33, 5));
  Tensor unused = register_parameter("unused", torch::ones(3));
  double dropout = 0;
};

inline std::shared_ptr<Net> make_net() {
  torch::manual_seed(0);
  return std::make_shared<Net>();
}

inline Tree make_batch(int64_t rows = 8) {
  return {torch::randn({rows, 12}), torch::randint(5, {rows}, torch::kLong)};
}

/// One weight, whose gradient is the batch.
struct Scalar : torch::nn::Module {
  Accelerator::Forward forward() {
    return [this](const Tree& gradient) { return weight * *gradient.as<double>(); };
  }
  double value() const { return weight.item<double>(); }

  Tensor weight = register_parameter("weight", torch::zeros({}));
};

inline AcceleratorConfig quiet(int64_t window = 1) {
  return {.dtype = "fp32", .grad_accum_steps = window, .max_grad_norm = 0, .verbose = false};
}

inline void expect_same_weights(const Net& ours, const Net& plain) {
  for (const auto& item : plain.named_parameters()) {
    EXPECT_TRUE(ours.named_parameters()[item.key()].allclose(item.value(), 1e-5, 1e-6))
        << item.key();
  }
}

inline void expect_identical_weights(const Net& ours, const Net& other) {
  for (const auto& item : other.named_parameters()) {
    EXPECT_TRUE(ours.named_parameters()[item.key()].equal(item.value())) << item.key();
  }
}

class TemporaryDirectory {
 public:
  TemporaryDirectory() { EXPECT_NE(mkdtemp(name_.data()), nullptr); }
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(name_, ignored);
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  std::string operator/(const std::string& name) const { return name_ + "/" + name; }

 private:
  std::string name_ = testing::TempDir() + "stoker-XXXXXX";
};

}  // namespace stoker
