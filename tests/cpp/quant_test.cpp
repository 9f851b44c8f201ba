#include <gtest/gtest.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "stoker/quantization.h"
#include "support.h"

namespace stoker::quant {
namespace {

struct Adapted : torch::nn::Module {
  Adapted() { base->weight.requires_grad_(false); }

  Tensor loss(const Tree& batch) {
    return torch::cross_entropy_loss(head(base(first(batch[0])).tanh()), batch[1]);
  }

  Linear first = register_module("first", Linear(12, 21));
  Linear base = register_module("base", Linear(21, 33));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(33, 5));
};

std::shared_ptr<Adapted> make_adapted(uint64_t seed = 0) {
  torch::manual_seed(seed);
  return std::make_shared<Adapted>();
}

TEST(Quant, RowsHaveTheBytesThatTheFormatsDefine) {
  const Tensor values = torch::tensor({-254.0F, 1.0F, -3.0F, 0.0F});
  const auto [codes, scales] = quantize_row_q8_0(values);
  EXPECT_TRUE(codes.equal(torch::tensor({-127, 1, -2, 0}, torch::kChar)));
  EXPECT_TRUE(dequantize_row_q8_0(codes, scales).equal(2.0F * codes));
  const auto [pairs, top] = quantize_row_nf4(torch::tensor({{-2.0F, 2.0F}, {0.0F, 0.9F}}));
  EXPECT_TRUE(pairs.equal(torch::tensor({{0x0f}, {0x7c}}, torch::kByte)));
  EXPECT_EQ(dequantize_row_nf4(pairs, top).sizes(), at::IntArrayRef({2, 2}));
}

TEST(Quant, AModelTrainsAsWithTheSameValuesInPlainLayers) {
  for (const char* format : {"q8_0", "nf4"}) {
    const auto model = make_adapted();
    const auto plain = make_adapted();
    quantize_frozen(*model, format);
    EXPECT_FALSE(model->named_parameters().contains("base.weight"));
    plain->base->weight.copy_(straight_through(plain->base->weight, format_named(format)));
    torch::optim::SGD optimizer(model->parameters(), 1);
    const Tree batch = make_batch();
    Accelerator(model, optimizer, quiet()).step(batch, [&](auto& b) { return model->loss(b); });
    plain->loss(batch).backward();
    for (const auto& item : model->named_parameters()) {
      const Tensor before = plain->named_parameters()[item.key()];
      EXPECT_TRUE(item.value().allclose(before - before.grad(), 1e-5, 1e-6)) << item.key();
    }
  }
}

TEST(Quant, ALayerIsSavedClonedAndCast) {
  const auto model = make_adapted();
  auto other = make_adapted(1);
  quantize_frozen(*model, "nf4");
  quantize_frozen(*other, "nf4");
  std::stringstream file;
  torch::save(model, file);
  torch::load(other, file);
  const Tensor input = torch::randn({3, 21});
  const Tensor output = model->base(input);
  EXPECT_TRUE(other->base(input).equal(output));
  EXPECT_TRUE(model->base->clone()->as<Linear>()->forward(input).equal(output));
  model->to(torch::kDouble);
  EXPECT_TRUE(model->base(input.to(torch::kDouble)).to(torch::kFloat).allclose(output, 1e-5, 1e-6));
}

TEST(Quant, ACheckpointRestoresTheCodes) {
  const Path folder = Path(testing::TempDir()) / "stoker_quantized";
  const std::array models{make_adapted(0), make_adapted(1)};
  for (const auto& model : models) {
    quantize_frozen(*model, "q8_0");
    FusedAdamW optimizer(model->parameters());
    Accelerator accelerator(model, optimizer, quiet());
    model == models[0] ? accelerator.save(folder) : accelerator.load(folder);
  }
  const Tree batch = make_batch();
  EXPECT_TRUE(models[1]->loss(batch).equal(models[0]->loss(batch)));
  std::filesystem::remove_all(folder);
}

TEST(Quant, WhatCannotBeConvertedIsNamedAndNothingChanges) {
  const auto model = make_adapted();
  model->head->weight.requires_grad_(false);
  EXPECT_THROW(quantize_frozen(*model, "nf4"), c10::TypeError);
  EXPECT_THROW(quantize_frozen(*model, "nf4", {"head", "haed"}), c10::ValueError);
  EXPECT_FALSE(model->base->quantized_weight());
  quantize_frozen(*model, "nf4", {"head"});
  EXPECT_TRUE(model->base->quantized_weight());
  EXPECT_THROW(quantize_frozen(*model, "nf4", {"head"}), c10::ValueError);
}

}  // namespace
}  // namespace stoker::quant
