// The path that a CPU with 16-bit instructions takes, which is run here on any.

#include <limits>

#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/zero_rows.h"
#include "support.h"

namespace stoker::runtime {
namespace {

/// Small whole numbers, whose sums are exact in bf16.
Tensor whole_numbers(int64_t rows, int64_t columns) {
  return torch::randint(-1, 2, {rows, columns}, torch::kBFloat16);
}

void expect_torchs_matmul(const Tensor& a, const Tensor& b) {
  const Tensor expected = a.to(torch::kDouble).mm(b.to(torch::kDouble));
  const Tensor ours = torch_mm_without_zero_rows(fastest_isa(), a, b).to(torch::kDouble);
  EXPECT_TRUE(torch::allclose(ours, expected, 0, 0, /*equal_nan=*/true));
}

TEST(ZeroRows, TorchsMatmulGivesTheSameGradients) {
  torch::manual_seed(0);
  const Tensor gradient = whole_numbers(300, 40) * (torch::arange(300).unsqueeze(1) % 3 == 0);
  const Tensor input = whole_numbers(300, 30);
  const Tensor weight = whole_numbers(40, 30);
  for (const double special : {1.0, std::numeric_limits<double>::infinity()}) {
    input[299][7] = special;
    weight[5][7] = special;
    expect_torchs_matmul(gradient, weight);
    expect_torchs_matmul(gradient.t(), input);
    expect_torchs_matmul(input.t(), gradient);
  }
}

TEST(ZeroRows, TorchIsGivenFewRowsInRoundNumbers) {
  const Tensor rows = torch::ones({300, 40}) * (torch::arange(300).unsqueeze(1) >= 200);
  const Tensor result = map_without_zero_rows(fastest_isa(), rows, [](const Tensor& taken) {
    EXPECT_EQ(taken.size(0), 128);
    return taken + 1;
  });
  EXPECT_TRUE(result.equal(rows + 1));
}

}  // namespace
}  // namespace stoker::runtime
