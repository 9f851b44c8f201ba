#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <cmath>

#include "stoker/io/state_file.h"
#include "stoker/trees.h"

namespace stoker::tree {
namespace {

using Dict = Tree::Dict;

/// Its elements are `unit` times 0, 1, 2, 2 and 4.
Tree sample(double unit = 1) {
  const Tree inner = Dict{{"b", 2 * unit * at::ones({1, 1})}, {"none", Tree()}};
  return Dict{{"w", Tree{unit * at::arange(3.0), 4 * unit}}, {"inner", inner}};
}

TEST(Tree, MathsTreatsItAsOneVector) {
  EXPECT_EQ(tree_size(sample()), 5);
  EXPECT_EQ(tree_bytes(sample()), 24);
  EXPECT_EQ(tree_bytes(tree_cast(sample(), at::kHalf)), 16);
  EXPECT_EQ(tree_norm(sample()).item<float>(), 5);
  EXPECT_EQ(tree_norm(sample(-1), INFINITY).item<float>(), 4);
  EXPECT_EQ(tree_dot(sample(), sample(2)).item<float>(), 50);
  EXPECT_TRUE(tree_equal(tree_add(sample(), sample(2), 3), sample(7)));
  EXPECT_TRUE(tree_equal(tree_zeros_like(sample()), sample(0)));
  EXPECT_EQ(tree_stack({sample(), sample()}, -1)["w"][0].tensor().sizes(), at::IntArrayRef({3, 2}));
  EXPECT_TRUE(tree_isfinite(sample()));
  EXPECT_FALSE(tree_isfinite(sample(NAN)));
  EXPECT_FALSE(tree_equal(sample(), sample(1.01)));
  EXPECT_TRUE(tree_equal(sample(), sample(1.01), 0.02));
  EXPECT_FALSE(tree_equal(sample(), sample()["w"]));
}

TEST(Tree, IsMappedTakenApartAndPutTogether) {
  std::vector<std::string> paths;
  tree_map_with_path(
      [&](const std::string& path, const at::Tensor& leaf) {
        paths.push_back(path);
        return leaf;
      },
      sample());
  EXPECT_EQ(paths, std::vector<std::string>({"w.0", "inner.b"}));
  const Tree reordered = Dict{{"inner", sample()["inner"]}, {"w", sample()["w"]}};
  const auto product = [](const at::Tensor& a, const at::Tensor& b) { return a * b; };
  EXPECT_EQ(tree_map(product, sample(), reordered)["inner"]["b"].tensor().item<float>(), 4);

  const auto [matrices, others] = split(sample(), [](auto& leaf) { return leaf.dim() == 2; });
  EXPECT_EQ(tree_size(matrices), 1);
  EXPECT_TRUE(tree_equal(merge(matrices, others), sample()));
  EXPECT_TRUE(flatten_dict(sample(), "/").find("inner/b"));
  EXPECT_TRUE(tree_equal(unflatten_dict(flatten_dict(sample())), sample()));
}

TEST(Tree, ADifferenceIsNamedAndTooDeepATreeRefused) {
  try {
    tree_add(Dict{{"a", Tree{at::ones(2), 1}}}, Dict{{"a", Tree{at::ones(1), 1}}});
    FAIL();
  } catch (const c10::ValueError& error) {
    EXPECT_NE(error.msg().find("differ at 'a.0'"), std::string::npos) << error.msg();
  }
  EXPECT_THROW(unflatten_dict(Dict{{"a.b", 1}, {"a", 2}}), c10::ValueError);
  EXPECT_THROW(tree_stack({}), c10::ValueError);
  Tree deep = 1;
  for (int depth = 0; depth <= kMaxDepth; ++depth) deep = Dict{{"in", deep}};
  EXPECT_THROW(tree_norm(deep), c10::ValueError);
  EXPECT_THROW(tree_equal(deep, deep), c10::ValueError);
  EXPECT_THROW(flatten_dict(deep), c10::ValueError);
}

TEST(Tree, IsSavedAndReadsWhatPythonSaved) {
  const Path file = Path(testing::TempDir()) / "stoker_tree.safetensors";
  save(sample(), file);
  EXPECT_TRUE(tree_equal(load(file), sample()));
  io::write_state_file(file, State::Dict{{"!tuple", State::List{at::ones(2), int64_t{7}}}});
  EXPECT_TRUE(tree_equal(load(file), {at::ones(2), 7}));
  io::write_state_file(file, State::List{std::string("text")});
  EXPECT_THROW(load(file), c10::ValueError);
  std::filesystem::remove(file);
}

}  // namespace
}  // namespace stoker::tree
