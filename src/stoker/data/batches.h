#pragma once

#include <memory>
#include <optional>

#include "stoker/core/state.h"
#include "stoker/core/tree.h"
#include "stoker/data/settings.h"

namespace stoker {

/// A source of batches, which can be gone through many times and can resume in the middle.
class Batches {
 public:
  static constexpr int64_t kNoEpoch = -1;  ///< Of a pass that is not training's.

  struct Position {
    int64_t epoch = 0;
    int64_t batch = 0;
  };

  virtual ~Batches() = default;

  /// Called before the first pass.
  virtual void configure(const data::Settings& /*settings*/) {}

  /// At batch 0, begins a new pass. At a later one, takes up the pass that was last begun or whose
  /// state was loaded, and leaves the global generators as they are.
  virtual void start(Position position) = 0;

  /// Nothing at the end of the pass.
  virtual std::optional<Tree> next() = 0;

  /// Whether `next` is sure to give nothing. It may do now what `next` would to find that out.
  virtual bool is_exhausted() const { return false; }

  /// Whether the latest batch is the last, as far as can be told without reading on.
  virtual bool is_on_last() const { return is_exhausted(); }

  /// Lets go of workers. The pass can still go on.
  virtual void rest() {}

  /// Batches in a pass. It may be an estimate.
  virtual std::optional<int64_t> size() const { return std::nullopt; }

  /// What the batches are. A saved position is used only if this has not changed.
  virtual std::string signature() const = 0;

  /// If the samples come in an order that does not depend on it.
  virtual std::optional<int64_t> batch_size() const { return std::nullopt; }

  /// Differs between ranks that have been given different data.
  virtual std::string fingerprint() const { return signature(); }

  /// Whether it gives only the batches of its settings' rank. Else the others are read and dropped.
  virtual bool skips_for_ranks() const { return false; }

  /// How they are made, for the report.
  virtual std::string method() const = 0;

  /// Those that make the batches. Nothing unless `num_workers` could add any.
  virtual std::optional<int64_t> workers() const { return std::nullopt; }

  /// Of all that is in the batch that `next` has just given.
  virtual std::string digest(const Tree& latest) const;

  /// Whether the batch at this place may depend on more than `state_dict` and the generators hold,
  /// and only making it twice can tell.
  virtual bool may_hide_state(Position /*position*/) const { return false; }

  /// What `start` needs to take up the present pass, apart from the generators. Reading on does not
  /// change it.
  virtual State state_dict() const { return {}; }
  virtual void load_state_dict(const State& /*state*/) {}

  /// Any random generators of its own.
  virtual State generators() const { return {}; }
  virtual void set_generators(const State& /*state*/) {}

  /// Known once the ranks have compared their batches.
  std::optional<bool> is_same_on_all_ranks;
};

namespace data {

/// Text that differs for batches with different values, but for chance.
std::string digest_of(const Tree& batch);

/// Carries a checksum on over a tensor's shape and an even sample of its values. It is quick enough
/// for every batch, and does not wait for a GPU.
uint32_t sampled_checksum(const at::Tensor& tensor, uint32_t before);

/// Warns that a resumed run is not the unbroken one, and why.
void warn_of_inexact_resume(const std::string& evidence);

}  // namespace data

/// Takes a source of batches, a list of ready ones, or nothing.
class BatchesRef {
 public:
  BatchesRef() = default;
  template <std::derived_from<Batches> Source>
  BatchesRef(std::shared_ptr<Source> batches) : batches_(std::move(batches)) {}
  BatchesRef(std::vector<Tree> batches);

  explicit operator bool() const { return batches_ != nullptr; }
  bool operator==(const BatchesRef&) const = default;
  Batches* operator->() const { return batches_.get(); }
  Batches& operator*() const { return *batches_; }

 private:
  std::shared_ptr<Batches> batches_;
};

}  // namespace stoker
