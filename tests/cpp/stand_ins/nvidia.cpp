// The few functions of libcuda and NVML that Stoker calls, for a machine with three GPUs. CUDA
// numbers them in another order than NVML, which does not know the last.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>

namespace {

constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

struct Card {
  const char* uuid;
  const char* name;
  unsigned cores;  ///< 0 if NVML does not tell.
  unsigned clock;
};

std::array<Card, 2> cards{
    {{"MIG-10111213-1415-1617-1819-1a1b1c1d1e1f", "Stand-in slice", 0, 1000},
     {"GPU-00010203-0405-0607-0809-0a0b0c0d0e0f", "Stand-in card", 10'000, 1500}}};

template <class Number>
int give(Number* to, Number value) {
  *to = value;
  return value == 0 ? kNotSupported : kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuInit(unsigned /*flags*/) { return kSuccess; }
int cuDeviceGetCount(int* count) { return give(count, 3); }
int cuDriverGetVersion(int* version) { return give(version, 12'080); }
int cuDeviceGet(int* device, int index) { return give(device, 100 + index); }

int cuDeviceGetUuid_v2(unsigned char* bytes, int device) {
  for (int i = 0; i < 16; ++i) bytes[i] = 16 * (device - 100) + i;
  return kSuccess;
}

/// 14 multiprocessors, of capability 8.0.
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = attribute == 16 ? 14 : attribute == 75 ? 8 : 0;
  return kSuccess;
}

int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetHandleByUUID(const char* uuid, Card** handle) {
  *handle = std::ranges::find(cards, std::string(uuid), &Card::uuid);
  return *handle == cards.end() ? kNotFound : kSuccess;
}

int nvmlDeviceGetName(const Card* card, char* name, unsigned size) {
  std::strncpy(name, card->name, size);
  return kSuccess;
}

int nvmlDeviceGetNumGpuCores(const Card* card, unsigned* cores) { return give(cores, card->cores); }

int nvmlDeviceGetClockInfo(const Card* card, int kind, unsigned* clock) {
  return give(clock, kind == 1 ? card->clock : 0);
}

int nvmlDeviceGetMaxClockInfo(const Card* card, int kind, unsigned* clock) {
  return give(clock, kind == 1 && card->cores > 0 ? 2000U : 0U);
}

int nvmlDeviceGetMemoryInfo(const Card* /*card*/, uint64_t* total_free_used) {
  std::ranges::copy(std::array<uint64_t, 3>{16ULL << 30, 12ULL << 30, 4ULL << 30}, total_free_used);
  return kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)
