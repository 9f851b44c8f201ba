#pragma once

// A loader and training draw from the same global generators, in turns. To read an epoch again
// without training, one must know where training had left a generator before each read.

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>

#include <array>
#include <optional>

#include "stoker/core/state.h"

namespace stoker::data {

/// The state of a Mersenne Twister, which torch's, Python's and numpy's global generators all are.
struct Twister {
  static Twister of(const at::Generator& generator);
  void put_in(const at::Generator& generator) const;

  bool operator==(const Twister&) const = default;

  std::array<uint32_t, at::MERSENNE_STATE_N> words{};
  int64_t used = 0;  ///< Of the words.
  /// Normal numbers are made in pairs, and the second is kept: one in double, and one in float.
  std::array<std::optional<double>, 2> normals;
};

/// Notes one generator's position before each read that drew from it after something else had. An
/// entry takes 40 bytes, since it is found again by running the generator on.
class DrawLog {
 public:
  static constexpr int64_t kMostEntries = int64_t{1} << 20;

  DrawLog() = default;
  explicit DrawLog(const State& state);

  /// Reads are numbered in order.
  void note(int64_t read, const Twister& before, const Twister& after);

  bool has(int64_t read) const;

  /// Runs `twister` on to its position before the read. If it never gets there, as when it was
  /// seeded in between, it is returned as it is, and the log forgets all.
  Twister recall(int64_t read, const Twister& twister);

  /// Takes no time, and later notes do not change it.
  State state_dict() const;

 private:
  struct Entry;

  const Entry* find(int64_t read) const;

  at::Tensor entries_;  ///< With room for more.
  int64_t count_ = 0;
  std::optional<Twister> left_;  ///< By the last read that drew.
};

}  // namespace stoker::data
