#include <gtest/gtest.h>
#include <torch/optim/sgd.h>

#include "stoker/runtime/kernel_choice.h"
#include "support.h"

namespace stoker::runtime {
namespace {

using Isas = std::vector<Isa>;

TEST(Isa, ANameStandsForItsFeaturesAndAllThatTheyNeed) {
  EXPECT_TRUE(includes(isa_named("AMX", "it"), Isa::avx512_bf16 | Isa::avx2));
  EXPECT_FALSE(includes(Isa::software_amx, Isa::avx2));
  EXPECT_EQ(name_of(isa_named("software_amx+avx2+software_bf16", "it")), "avx2+software_amx");
  EXPECT_EQ(name_of(Isa::portable), "portable");
  EXPECT_THROW(isa_named("amx+sve", "it"), c10::ValueError);
}

TEST(Isa, DotProductsComeFirstUnlessTheCoresHaveAmx) {
  EXPECT_EQ(ranked_isas(Isa::avx512_bf16),
            (Isas{Isa::avx512_bf16, Isa::avx512, Isa::avx2, Isa::portable}));
  EXPECT_EQ(ranked_isas(Isa::amx),
            (Isas{Isa::amx, Isa::avx512, Isa::avx512_bf16, Isa::avx2, Isa::portable}));
  EXPECT_EQ(ranked_isas(Isa::software_amx), Isas{Isa::portable});
}

/// The CPU's own features, and the software tiles on each kind of vector.
Isas isas_with_tiles() {
  Isas isas;
  for (const Isa isa : usable_isas()) {
    if (has_bf16(isa)) {
      isas.push_back(isa);
    } else {
      isas.insert(isas.end(), {isa | Isa::software_amx, isa | Isa::software_bf16});
    }
  }
  return isas;
}

class Tiles : public testing::TestWithParam<Isa> {
  void SetUp() override { pin_isa(GetParam()); }
  void TearDown() override { pin_isa(std::nullopt); }
};

double error_of(const Tensor& ours, const Tensor& expected) {
  return ((ours - expected).abs().max() / expected.abs().max()).item<double>();
}

TEST_P(Tiles, PassTheirCheck) { EXPECT_EQ(tile_isa(), GetParam()); }

TEST_P(Tiles, GiveALayersGradientsAsFloat64Does) {
  for (const auto& [name, type] : {std::pair("bf16", torch::kBFloat16), {"fp32", torch::kFloat}}) {
    torch::nn::Linear layer(83, 70);
    torch::optim::SGD optimizer(layer->parameters(), 1);
    Accelerator accelerator(layer, optimizer,
                            {.dtype = name, .grad_accum_steps = 2, .verbose = false});
    const Tensor x = torch::randn({131, 83}).requires_grad_();
    const Tensor upstream = torch::randn({131, 70}).to(type);
    {
      const auto scope = accelerator.scope();
      layer(x).backward(upstream);
    }
    const auto wide = [type = type](const Tensor& tensor) {
      return tensor.detach().to(type).to(torch::kDouble);
    };
    EXPECT_LT(error_of(x.grad(), wide(upstream).mm(wide(layer->weight))), 2e-6) << name;
    EXPECT_LT(error_of(layer->weight.grad(), wide(upstream).t().mm(wide(x))), 2e-6) << name;
    EXPECT_LT(error_of(layer->bias.grad(), wide(upstream).sum(0)), 2e-6) << name;
  }
}

TEST_P(Tiles, AttendAsFloat64Does) {
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 1);
  Accelerator accelerator(model, optimizer, quiet());
  const auto gradient_of = [](const Tensor& values) {
    const Tensor qkv = values.detach().requires_grad_();
    torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true)
        .backward(values[0].flip(2));
    return qkv.grad();
  };
  const Tensor values = torch::randn({3, 1, 2, 75, 40}).to(torch::kBFloat16);
  const Tensor expected = gradient_of(values.to(torch::kDouble));
  const auto scope = accelerator.scope();
  EXPECT_LT(error_of(gradient_of(values), expected), 1.0 / 64);
}

INSTANTIATE_TEST_SUITE_P(OfThisCpu, Tiles, testing::ValuesIn(isas_with_tiles()));

}  // namespace
}  // namespace stoker::runtime
