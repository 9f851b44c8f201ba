#include <torch/optim/sgd.h>

#include <thread>

#include "stoker/core/json.h"
#include "stoker/io/file.h"
#include "stoker/profile/summary.h"
#include "support.h"

namespace stoker {
namespace {

int64_t occurrences(const std::string& text, const std::string& part) {
  int64_t count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(Profile, ATraceHasTheStepsAndTheirPhases) {
  const TemporaryDirectory directory;
  const auto net = make_net();
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  Accelerator accelerator(net, optimizer, quiet(), {.loader = std::vector<Tree>(5, make_batch())});
  Trace trace = profile_training(3, directory / "trace.json");
  for (const Tree& batch : accelerator.dataloader()) {
    accelerator.step(batch, [&](const Tree& moved) { return net->loss(moved); });
    trace.step();
  }
  const std::string text = io::read_file(directory / "trace.json", 1 << 24);
  EXPECT_NO_THROW(Json::parse(text));
  EXPECT_EQ(occurrences(text, "\"ProfilerStep#"), 3);
  EXPECT_EQ(occurrences(text, "\"stoker::backward\""), 3);
  EXPECT_GT(trace.phases().at("wait_for_data"), 0);
}

TEST(Profile, AnOpsOwnTimeLeavesOutWhatItCalls) {
  constexpr int64_t kMs = 1'000'000;
  const profile::Summary summary({{"inner", false, 1, 3 * kMs, 9 * kMs},
                                  {"ProfilerStep#0", false, 1, 0, 10 * kMs},
                                  {phase::kForward, false, 1, 2 * kMs, 10 * kMs},
                                  {"kernel", true, 1, 4 * kMs, 8 * kMs}});
  EXPECT_DOUBLE_EQ(summary.phases().at("forward"), 8);
  EXPECT_TRUE(summary.text(2).ends_with(
      "6.000   60.0%        1  inner\n       4.000   40.0%        1  GPU: kernel"))
      << summary.text(2);
}

TEST(Profile, BenchmarkTimesAfterItsWarmUp) {
  int calls = 0;
  const BenchmarkResult result =
      benchmark([&] { std::this_thread::sleep_for(std::chrono::milliseconds(++calls)); }, 4,
                /*n_runs=*/3, /*n_warmup=*/2);
  EXPECT_EQ(calls, 5);
  EXPECT_GE(result.min_ms, 3);
  EXPECT_DOUBLE_EQ(
      compare_speedup({.median_ms = 6, .batch_size = 4}, {.median_ms = 2, .batch_size = 4}), 3);
}

TEST(Compile, IsRefusedWithoutPython) {
  const auto net = make_net();
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  EXPECT_THROW(Accelerator(net, optimizer, {.compile = true}), c10::ValueError);
}

}  // namespace
}  // namespace stoker
