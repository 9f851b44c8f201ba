#pragma once

// Sources of batches that can resume in the middle of an epoch. See docs/data.md.

#include <ATen/core/Generator.h>

#include <memory>
#include <optional>

#include "stoker/core/state.h"
#include "stoker/core/tree.h"

namespace stoker {
namespace data {

/// @cond internal
/// How an Accelerator wants its batches to be made. docs/data.md describes the rules.
struct Settings {
  static constexpr int64_t kMostAddedWorkers = 8;
  static constexpr int64_t kOwnWorkers = -1;
  static constexpr int64_t kAutoWorkers = -2;

  bool turbo = true;
  int64_t num_workers = kOwnWorkers;
  int64_t prefetch_factor = 4;
  c10::Device device = c10::kCPU;
  /// Of each round of `ranks` batches, this process takes number `rank`.
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t processes = 1;  ///< On this machine, which share its cores.
  /// Other ranks, which draw other random numbers in training, must read the same.
  bool is_read_alike = false;
  /// An epoch's start is read only to be compared, and then again by the same workers.
  bool is_probe = false;

  /// The workers for an indexable data set whose own loader asks for `asked`.
  int64_t workers(int64_t asked) const;

  int64_t cores() const;  ///< This process's share.

  bool pins() const;
};
/// @endcond

}  // namespace data

/// A source of batches, which can be gone through many times and can resume in the middle.
/// `tensor_batches`, `sample_batches` and `stream_batches` make one.
class Batches {
 public:
  /// @cond internal
  static constexpr int64_t kNoEpoch = -1;  ///< Of an epoch that is not training's.
  /// @endcond

  /// A place in the data.
  struct Position {
    int64_t epoch = 0;  ///< From 0, or -1 for a pass that is not training's.
    int64_t batch = 0;  ///< Batches of that epoch that came before.
  };

  virtual ~Batches() = default;

  /// @cond internal
  /// Called before the first epoch.
  virtual void configure(const data::Settings& /*settings*/) {}
  /// @endcond

  /// At batch 0, begins a new epoch. At a later one, takes up the epoch that was last begun or
  /// whose state was loaded, and leaves the global generators as they are.
  virtual void start(Position position) = 0;

  /// The next batch, or nothing at the end of the epoch.
  virtual std::optional<Tree> next() = 0;

  /// @cond internal
  /// Whether `next` is sure to give nothing. It may do now what `next` would to find that out.
  virtual bool is_exhausted() const { return false; }

  /// Whether the latest batch is the last, as far as can be told without reading on.
  virtual bool is_on_last() const { return is_exhausted(); }

  /// Lets go of workers. The epoch can still go on.
  virtual void release_workers() {}
  /// @endcond

  /// The number of batches in an epoch, if it is known. It may be an estimate.
  virtual std::optional<int64_t> size() const { return std::nullopt; }

  /// Text that identifies the data. A saved position is used only if this has not changed.
  virtual std::string signature() const = 0;

  /// @cond internal
  /// If the samples come in an order that does not depend on it.
  virtual std::optional<int64_t> batch_size() const { return std::nullopt; }

  /// Differs between ranks that have been given different data.
  virtual std::string fingerprint() const { return signature(); }

  /// Whether it gives only the batches of its settings' rank. Else the others are read and dropped.
  virtual bool skips_for_ranks() const { return false; }
  /// @endcond

  /// Says how the batches are made, for the report.
  virtual std::string method() const = 0;

  /// @cond internal
  /// Those that make the batches. Nothing unless `num_workers` could add any.
  virtual std::optional<int64_t> workers() const { return std::nullopt; }

  /// Of all that is in the batch that `next` has just given.
  virtual std::string digest(const Tree& latest) const;

  /// Whether the batch at this position may depend on more than `state_dict` and the generators
  /// hold, and only making it twice can tell.
  virtual bool may_hide_state(Position /*position*/) const { return false; }
  /// @endcond

  /// What `start` needs to take up the present epoch, apart from the generators. Reading on does
  /// not change it.
  virtual State state_dict() const { return {}; }

  /// Restores what `state_dict` returned.
  virtual void load_state_dict(const State& /*state*/) {}

  /// @cond internal
  /// Any random generators of its own.
  virtual State generators() const { return {}; }
  virtual void set_generators(const State& /*state*/) {}

  /// Known once the ranks have compared their batches.
  std::optional<bool> is_same_on_all_ranks;
  /// @endcond
};

/// A loader, as an argument: a source of batches, a list of ready ones, or nothing.
class BatchesRef {
 public:
  /// No loader.
  BatchesRef() = default;

  /// Shares a source of batches.
  template <std::derived_from<Batches> Source>
  BatchesRef(std::shared_ptr<Source> batches) : batches_(std::move(batches)) {}

  /// Keeps a list of ready batches.
  BatchesRef(std::vector<Tree> batches);

  /// @cond internal
  explicit operator bool() const { return batches_ != nullptr; }
  bool operator==(const BatchesRef&) const = default;
  Batches* operator->() const { return batches_.get(); }
  Batches& operator*() const { return *batches_; }
  /// @endcond

 private:
  std::shared_ptr<Batches> batches_;
};

/// How samples become batches. These mean what they do for Python's DataLoader, and give the same
/// order from the same seed.
struct BatchOptions {
  int64_t batch_size = 1;                  ///< Samples in each batch.
  bool shuffle = false;                    ///< Whether each epoch has a new random order.
  bool drop_last = false;                  ///< Whether a short last batch is left out.
  int64_t num_workers = 0;                 ///< Threads that make batches ahead.
  std::optional<at::Generator> generator;  ///< For shuffling. By default, torch's global one.
};

/// Makes the batch of the samples at `indices`. It may be called on several threads at once, and
/// resumes exactly if it draws only from `random`, which is seeded for this batch.
using Fetch = std::function<Tree(const at::Tensor& indices, const at::Generator& random)>;

/// Batches of a data set whose `samples` have indices. Resuming fetches none of them again.
std::shared_ptr<Batches> sample_batches(int64_t samples, Fetch fetch, BatchOptions options);

/// Batches of tensors in memory, whose first dimension counts the samples. Each batch is gathered
/// whole, in the same structure.
std::shared_ptr<Batches> tensor_batches(const Tree& tensors, BatchOptions options);

/// Each call gives the next batch of one epoch, or nothing at its end.
using NextBatch = std::function<std::optional<Tree>()>;

/// Batches that can only be read in order. `open` begins an epoch. Resuming reads the epoch again
/// up to its position: that is exact if the stream's only randomness is torch's global CPU
/// generator, and warns if it gives other batches than before.
std::shared_ptr<Batches> stream_batches(std::function<NextBatch()> open);

/// A stream of the batches in a range that outlives the result, such as a LibTorch data loader. It
/// holds trees, or stacked examples, which become `{data, target}`.
template <class Range>
  requires requires(Range& range) { range.begin(); }
std::shared_ptr<Batches> stream_batches(Range& range) {
  return stream_batches([&range]() -> NextBatch {
    return [&range, at = range.begin(), is_first = true]() mutable -> std::optional<Tree> {
      if (!std::exchange(is_first, false)) ++at;
      if (at == range.end()) return std::nullopt;
      if constexpr (requires { at->target; }) {
        return Tree{at->data, at->target};
      } else {
        return Tree(*at);
      }
    };
  });
}

}  // namespace stoker
