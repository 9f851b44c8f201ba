#include <torch/optim/adamw.h>

#include <thread>

#include "support.h"

namespace stoker {
namespace {

int64_t calls_taken(const Enabled& enabled) {
  int64_t taken = 0;
  for (const OpUse& use : enabled.report().ops) taken += use.taken;
  return taken;
}

std::shared_ptr<Net> trained_by_its_own_loop() {
  auto net = make_net();
  net->dropout = 0.2;
  torch::optim::AdamW optimizer(net->parameters(), 1e-3);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    net->loss(make_batch(64)).backward();
    optimizer.step();
  }
  return net;
}

TEST(Enable, AProgramsOwnLoopGetsTheKernelsAndKeepsItsResults) {
  const auto plain = trained_by_its_own_loop();
  {
    const auto enabled = enable();
    expect_same_weights(*trained_by_its_own_loop(), *plain);
    EXPECT_GT(calls_taken(enabled), 0);
  }
  expect_identical_weights(*trained_by_its_own_loop(), *plain);
}

TEST(Enable, ItHoldsInEveryThreadUntilItIsDisabled) {
  auto enabled = enable();
  std::thread(trained_by_its_own_loop).join();
  const int64_t taken = calls_taken(enabled);
  EXPECT_GT(taken, 0);
  enabled.disable();
  std::thread(trained_by_its_own_loop).join();
  EXPECT_EQ(calls_taken(enabled), taken);
}

}  // namespace
}  // namespace stoker
