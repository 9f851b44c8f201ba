#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "stoker/core/model.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/memory/offload/buffer.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {

/// A model's weights and gradients in a slow tier.
///
/// Within a scope, each op that reads such a weight is handed a *visit*: a copy on the device that
/// lasts as long as the op. That needs no knowledge of the model, so it serves any module tree in
/// either language. Backward fetches the weight again. The order of the fetches is learnt from one
/// pass, and the next pass fetches ahead by it.
class OffloadedWeights : public std::enable_shared_from_this<OffloadedWeights> {
 public:
  /// With `is_exclusive`, no other object of this class takes the weights over.
  OffloadedWeights(ModelRef model, std::shared_ptr<OffloadStore> tier, bool is_exclusive);

  /// Sends the weights home, or those of them that have been replaced since, and moves the rest of
  /// the model to the device.
  void adopt();

  /// Brings the weights and their gradients back to the device for good.
  void release();

  bool is_exclusive() const { return is_exclusive_; }
  bool is_active() const { return hooks_.has_value(); }
  void set_prefetch_bytes(int64_t bytes) { prefetch_bytes_ = bytes; }

  /// Drops whatever was fetched ahead.
  void end_pass();

  /// For a saved visit, what fetches it again. Else null.
  dispatch::Unpack pack(const at::Tensor& tensor);

  /// `weight` is offloaded, or a view of one that is.
  at::Tensor visit(const at::Tensor& weight);

  /// Something is about to write to a weight.
  void drop_copies();

  c10::Device device() const { return tier_->device(); }

 private:
  /// A range of a home, which it does not keep alive.
  struct Source {
    c10::weak_intrusive_ptr<c10::StorageImpl> home;
    int64_t first;
    int64_t count;
    at::Tensor bytes() const;
    bool operator==(const Source&) const = default;
  };

  struct Fetch {
    Source source;
    Version version;
  };

  struct Ahead {
    size_t place;
    Version version;
    c10::Storage copy;
    Transfer transfer;
  };

  struct Visit {
    c10::weak_intrusive_ptr<c10::StorageImpl> copy;
    Fetch fetch;
  };

  std::vector<at::Tensor> candidates() const;
  c10::Storage fetch(const Fetch& wanted);
  void fetch_ahead();
  void hook_gradients();

  ModelRef model_;
  std::shared_ptr<OffloadStore> tier_;
  bool is_exclusive_;
  int64_t prefetch_bytes_ = 0;
  std::vector<at::Tensor> weights_;
  std::optional<dispatch::GradientHooks> hooks_;

  std::recursive_mutex mutex_;
  std::vector<Visit> visits_;
  std::vector<Fetch> this_pass_;
  std::vector<Fetch> expected_;
  size_t place_ = 0;  ///< In `expected_`, of the next fetch.
  std::deque<Ahead> ahead_;
};

/// The parameters that could be offloaded from the device, but for any that are an exclusive
/// owner's, unless `even_if_taken`.
std::vector<at::Tensor> offloadable_weights(const Model& model, c10::Device device,
                                            bool even_if_taken = false);

/// Whether a weight is offloaded by an exclusive owner.
bool is_taken(const at::Tensor& weight);

/// Has the dispatcher hand ops their visits. Later calls do nothing.
void route_offloaded_tensors();

}  // namespace stoker::memory
