#pragma once

#include <mutex>
#include <span>
#include <unordered_set>

#include "stoker/dispatch/op_observer.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/offload/store.h"
#include "stoker/memory/plan/profile.h"
#include "stoker/memory/saved_storages.h"

namespace stoker::memory {

/// Writes the Profile of a pass that it is told about, and spares that pass most of its memory: an
/// idle saved tensor is freed, and backward gets zeros in its place, or its values from a store.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  /// `weights` are those that could be offloaded. Without `frees_idle`, saved tensors keep their
  /// values. With a `store` they do too: those that are freed wait there.
  Recorder(c10::Device device, Limit limit, std::span<const at::Tensor> weights, bool frees_idle,
           std::shared_ptr<OffloadStore> store = nullptr);

  /// Only the ops that the program calls count, and not those that they are made of.
  void begin_op(const dispatch::ObservedOp& op);
  void end_op();

  void enter_block(std::span<const at::Tensor> inputs);
  void leave_block() noexcept;

  /// `fetch`, if there is one, brings back a weight that is really offloaded.
  dispatch::Unpack pack(const at::Tensor& tensor, dispatch::Unpack fetch);
  void end_forward();

  /// Frees a gradient that has just been made. Without `counts`, it is not the device's.
  void take_gradient(const at::Tensor& leaf, bool counts);

  /// Leaves it with its parameter. Without `is_new`, it has been added to an older one.
  void keep_gradient(const at::Tensor& leaf, bool is_new);

  /// Ends the measuring and the limit, even if a graph still refers to this.
  void stop();

  Profile finish();

 private:
  struct Item;
  struct WeightInUse;

  int now() const { return static_cast<int>(profile_.moments.size()); }
  bool is_weight(const at::Tensor& tensor) const;
  int64_t bytes_held_by_deferred() const;
  std::shared_ptr<Item> item_for(const at::Tensor& tensor);
  void begin_moment(const at::Tensor& new_gradient = {});
  void end_moment();
  void release_idle();
  void release(Item& item);
  void restore(Item& item);
  void note_unpack(int block);

  c10::Device device_;
  std::unique_ptr<Gauge> gauge_;
  bool frees_idle_;
  std::shared_ptr<OffloadStore> store_;
  int64_t room_bytes_;
  std::unordered_set<const c10::StorageImpl*> weights_;
  std::recursive_mutex mutex_;
  Profile profile_;
  Profile::Moment moment_{};
  int64_t kept_bytes_ = 0;  ///< Of the idle tensors that are not freed, and that moments leave out.
  int64_t kept_at_start_ = 0;
  int op_depth_ = 0;
  int64_t op_weight_bytes_ = 0;
  int64_t unpacked_weight_bytes_ = 0;
  at::Tensor last_gradient_;
  int block_ = Profile::kNone;
  std::unordered_set<const c10::StorageImpl*> block_weights_;
  std::unordered_set<const c10::TensorImpl*> with_gradient_;
  SavedStorages<Item> known_;
  std::vector<std::weak_ptr<Item>> in_use_;
  std::vector<std::shared_ptr<Item>> block_inputs_;
  std::vector<std::pair<int, Version>> input_versions_;  ///< With the block that was handed each.
};

}  // namespace stoker::memory
