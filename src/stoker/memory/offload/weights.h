#pragma once

#include <deque>
#include <mutex>

#include "stoker/core/model.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/memory/offload/buffer.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {

/// Keeps a model's weights and gradients in an OffloadStore.
///
/// Within a scope, each op that reads such a weight is handed a copy on the device, which lasts as
/// long as the op. That needs no knowledge of the model, so it serves any module tree in either
/// language. Backward fetches the weight again. The order of the fetches is learnt from one pass,
/// and the next pass prefetches by it.
class OffloadedWeights : public std::enable_shared_from_this<OffloadedWeights> {
 public:
  /// With `is_exclusive`, no other object of this class takes the weights over.
  OffloadedWeights(ModelRef model, std::shared_ptr<OffloadStore> store, bool is_exclusive);

  /// Offloads the weights, or those of them that have been replaced since, and moves the rest of
  /// the model to the device.
  void adopt();

  /// Brings the weights and their gradients back to the device for good.
  void release();

  bool is_exclusive() const { return is_exclusive_; }
  bool is_active() const { return hooks_.has_value(); }
  void set_prefetch_bytes(int64_t bytes) { prefetch_bytes_ = bytes; }

  /// Drops whatever was prefetched.
  void end_pass();

  /// For a saved device copy, what fetches it again. Else null.
  dispatch::Unpack pack(const at::Tensor& tensor);

  /// `weight` is offloaded, or a view of one that is.
  at::Tensor device_copy(const at::Tensor& weight);

  /// Something is about to write to a weight.
  void drop_copies();

  c10::Device device() const { return store_->device(); }

 private:
  /// A range of an offloaded storage, which it does not keep alive.
  struct Source {
    c10::weak_intrusive_ptr<c10::StorageImpl> buffer;
    int64_t first;
    int64_t count;
    at::Tensor bytes() const;
    bool operator==(const Source&) const = default;
  };

  struct Fetch {
    Source source;
    Version version;
  };

  struct Prefetch {
    size_t index;  ///< In `expected_`.
    Version version;
    c10::Storage copy;
    Transfer transfer;
  };

  struct DeviceCopy {
    c10::weak_intrusive_ptr<c10::StorageImpl> copy;
    Fetch fetch;
  };

  std::vector<at::Tensor> candidates() const;
  c10::Storage fetch(const Fetch& wanted);
  void prefetch();
  void hook_gradients();

  ModelRef model_;
  std::shared_ptr<OffloadStore> store_;
  bool is_exclusive_;
  int64_t prefetch_bytes_ = 0;
  std::vector<at::Tensor> weights_;
  std::optional<dispatch::GradientHooks> hooks_;

  std::recursive_mutex mutex_;
  std::vector<DeviceCopy> device_copies_;
  std::vector<Fetch> this_pass_;
  std::vector<Fetch> expected_;
  size_t position_ = 0;  ///< In `expected_`, of the next fetch.
  std::deque<Prefetch> prefetched_;
};

/// The parameters that could be offloaded from the device, but for any that are an exclusive
/// owner's, unless `include_exclusive`.
std::vector<at::Tensor> offloadable_weights(const Model& model, c10::Device device,
                                            bool include_exclusive = false);

/// Whether a weight is offloaded by an exclusive owner.
bool is_exclusively_offloaded(const at::Tensor& weight);

/// Has the dispatcher hand ops their device copies. Later calls do nothing.
void route_offloaded_tensors();

}  // namespace stoker::memory
