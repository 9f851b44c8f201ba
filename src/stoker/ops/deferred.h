#pragma once

// *Deferred* logits have a shape, strides and a history, but no memory until something reads them.
// They are intercepted, so that ops come to deferred_ops.cpp first. Anything else that asks for
// their memory, as `data_ptr()` and `numpy()` do, has them stored first.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "stoker/dispatch/deferred_tensor.h"
#include "stoker/ops/head.h"

namespace stoker::ops {

using dispatch::as_unfilled, dispatch::has_known_history, dispatch::note_history,
    dispatch::unfilled;
using dispatch::is_deferred, dispatch::store_deferred;

/// Stores all that this thread has deferred since it made that autograd node, and still has.
void store_deferred_since(uint64_t first_node);

/// The weights that deferred logits keep alive.
std::vector<at::Tensor> weights_of_deferred();

/// An operand's present values, for logits of that type. On the CPU they are copy-on-write, and
/// keep their own type. On a GPU they are a copy: a write would move shared memory, whose address
/// CUDA graphs keep, and torch does not follow such memory from one stream to another.
at::Tensor kept_for_logits(const at::Tensor& operand, at::ScalarType type);

/// Whether a layer on that kind of device is so wide that it may be a head. The shapes alone
/// decide, so that a run rounds in the same way whatever came before.
bool may_be_head(int64_t rows, int64_t features, int64_t classes, bool is_on_cpu);

/// A head's deferred logits with the copies that have been made of them. They are all stored at
/// once, as they would have been, so none can be written to while another still depends on it.
class DeferredGroup {
 public:
  /// How a member is made from an earlier one, or changed in place. No tensor has a history.
  struct PendingOp {
    at::Tensor result;
    at::Tensor source;
    std::function<void(at::Tensor& result, const at::Tensor& source)> run;
  };

  /// `logits` is contiguous and without memory. The group keeps the operands' present values.
  static std::shared_ptr<DeferredGroup> of(const Head& head, const at::Tensor& logits);

  /// Those that are not stored, from the oldest on.
  static std::vector<std::shared_ptr<DeferredGroup>> all_deferred();

  bool is_stored() const { return is_stored_; }

  /// Any thread may call this, at any time.
  void store();

  void add(PendingOp op);

  /// The operands as the head saw them, for a loss that spares `bytes`. Nothing once stored.
  /// Only one loss gets them for training, since each would make a whole gradient of the weight.
  std::optional<Head> head_for_loss(int64_t bytes, bool needs_gradient);

  /// The tensor that the head was given. Undefined once stored.
  at::Tensor weight() const;

  bool is_of_this_thread_since(uint64_t first_node) const;

  /// Whether a checkpoint that began after the head is running. It will run its ops again, and by
  /// then the logits may have been stored.
  bool is_in_later_checkpoint() const;

 private:
  struct Pending {
    Head head;
    at::Tensor given_weight;
    at::Tensor logits;
    std::vector<PendingOp> later_ops;
  };

  /// A weight that nothing but the group needs any more, and that is larger than the logits.
  struct StaleWeight {
    const void* data;
    const void* successor;  ///< The storage that has its newer values, if any has.
  };

  DeferredGroup(const Head& head, const at::Tensor& logits);

  static void shed_old_weights();
  std::optional<StaleWeight> stale_weight() const;

  mutable std::mutex mutex_;
  std::optional<Pending> pending_;
  std::atomic<bool> is_stored_ = false;
  bool awaits_loss_;
  bool has_trained_ = false;
  int64_t spared_bytes_ = 0;
  c10::Stream stream_;
  uint64_t thread_;
  uint64_t node_;
  const void* saved_tensor_hook_;
};

/// Which logits a storage is to hold. Their order is outer rows x classes x inner rows.
struct LogitMap {
  /// The head's row for each place in the tensor's other dimensions, in order. Nothing unless `dim`
  /// runs through all the classes.
  std::optional<std::vector<int64_t>> rows_of(const at::Tensor& tensor, int64_t dim) const;

  /// The map of a dense copy of the tensor that has these strides.
  std::optional<LogitMap> of_copy(const at::Tensor& tensor, at::IntArrayRef strides) const;

  std::shared_ptr<DeferredGroup> group;
  int64_t classes = 0;
  int64_t class_stride = 1;
  std::vector<int64_t> rows;
  bool has_bias = false;
  at::Tensor added_bias;  ///< One that came after the head's matmul.
  bool is_log_softmax = false;
};

/// Deferred logits over a tensor from `unfilled`, with no history.
at::Tensor deferred(const at::Tensor& unfilled, LogitMap map);

/// Null unless the tensor is intercepted, and is or was deferred.
LogitMap* map_of(const at::Tensor& tensor);

}  // namespace stoker::ops
