#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>
#include <vector>

#include "stoker/allocator/pool.h"
#include "stoker/dispatch/scope.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::runtime {
namespace {

/// Allocates, fills, checks and frees blocks. False if a block was disturbed.
bool churn(unsigned char mark, int rounds) {
  bool intact = true;
  for (int round = 0; round < rounds; ++round) {
    const size_t size = 1 + static_cast<size_t>(round) * 7919 % 100'000;
    const c10::DataPtr block = c10::GetCPUAllocator()->allocate(size);
    auto* data = static_cast<unsigned char*>(block.get());
    std::memset(data, mark, size);
    intact = intact && data[0] == mark && std::memcmp(data, data + 1, size - 1) == 0;
  }
  return intact;
}

TEST(Pool, ThreadsShareItAndTheCountComesBack) {
  dispatch::install_pool();
  const int64_t before = allocator::pool::stats().live_bytes;
  {
    std::vector<std::jthread> threads;
    for (unsigned char mark = 1; mark <= 4; ++mark) {
      threads.emplace_back([mark] { EXPECT_TRUE(churn(mark, 5000)); });
    }
  }
  EXPECT_EQ(allocator::pool::stats().live_bytes, before);
}

TEST(Pool, AForkedChildCanAllocateWhateverAnotherThreadWasDoing) {
  dispatch::install_pool();
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) c10::GetCPUAllocator()->allocate(64);
  });
  for (int attempt = 0; attempt < 30; ++attempt) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      _exit(churn(9, 10) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

TEST(Pool, FreesRawMemoryThatTorchAllocatedBeforeIt) {
  void* early = c10::GetDefaultCPUAllocator()->raw_allocate(1000);
  dispatch::install_pool();
  const int64_t before = allocator::pool::stats().live_bytes;
  c10::GetCPUAllocator()->raw_deallocate(early);
  EXPECT_EQ(allocator::pool::stats().live_bytes, before);
}

struct Warnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }
  std::vector<std::string> texts;
};

TEST(KernelChoice, StepsDownPastABuildThatDisagreesAndWarnsOnce) {
  pin_isa(std::nullopt);
  Warnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const KernelChoice choice("broken", [](Isa isa) { return isa != vectors_of(fastest_isa()); });
  std::vector<Isa> builds = usable_isas();
  std::erase_if(builds, has_bf16);
  const auto next = builds.size() > 1 ? std::optional(builds[1]) : std::nullopt;
  EXPECT_EQ(choice.get(), next);
  EXPECT_EQ(choice.get(), next);
  ASSERT_EQ(warnings.texts.size(), 1U);
  EXPECT_NE(warnings.texts[0].find("broken kernel disagrees with torch"), std::string::npos);
  EXPECT_NE(failed_checks().back().find("broken"), std::string::npos);
}

TEST(KernelChoice, LeavesTheOpToTorchIfNoBuildAgrees) {
  Warnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  EXPECT_EQ(KernelChoice("hopeless", [](Isa) { return false; }).get(), std::nullopt);
}

TEST(KernelChoice, ABuildThatLosesToTorchRunsOnlyWhenPinned) {
  const KernelChoice choice("wide", [](Isa) { return true; }, Isa::avx2);
  pin_isa(Isa::portable);
  EXPECT_EQ(choice.get(), Isa::portable);
  pin_isa(std::nullopt);
  EXPECT_NE(choice.get(), Isa::portable);
}

TEST(KernelChoice, ChecksFailOnNanAndOnAWrongValue) {
  const at::Tensor values = sample({9});
  EXPECT_TRUE(nearly_equal(values, values.clone()));
  EXPECT_FALSE(nearly_equal(values.add(1e-3), values));
  const at::Tensor nan = values.mul(NAN);
  EXPECT_FALSE(nearly_equal(nan, values) || nearly_equal(values, nan) || nearly_equal(nan, nan));
}

}  // namespace
}  // namespace stoker::runtime
