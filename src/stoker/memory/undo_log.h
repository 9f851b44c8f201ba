#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <unordered_map>

#include "stoker/dispatch/op_observer.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {

/// An undo log: tensors and generators as they were before a forward pass changed them, whoever
/// owns them. It keeps no tensor alive, and budgets do not count its copies.
class UndoLog {
 public:
  class Watch;

  UndoLog() = default;
  ~UndoLog();
  UndoLog(const UndoLog&) = delete;
  UndoLog& operator=(const UndoLog&) = delete;

  /// Which memory the tensor is a view of, its version, and whether it needs a gradient.
  void keep_view(const at::Tensor& tensor);

  /// Its values too, even against code that writes to them without an op.
  void keep(const at::Tensor& tensor);

  /// What `keep` takes. A large tensor costs nothing until it is written to.
  static int64_t bytes_to_keep(const at::Tensor& tensor);

  void undo() const;

  /// Runs `work` on everything as it was, and then returns to the present. Throws if something that
  /// the pass only read has changed since.
  void replay(c10::function_ref<void()> work) const;

  /// Whether an op saved a tensor for backward and only then filled it, as RReLU does its slopes.
  bool saves_before_filling() const { return saves_before_filling_; }

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  struct View {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    at::Tensor memory;
    Version version;
    bool requires_grad;
  };

  struct Range {
    WeakStorage storage;
    int64_t first;
    at::Tensor copy;

    /// The bytes as they are now. Undefined if they are gone, or known to equal the copy.
    at::Tensor changed() const;
  };

  struct Read {
    WeakStorage storage;
    Version version;
    c10::DimVector shape;
  };

  void keep_bytes(const at::Tensor& bytes, bool on_write);
  void keep_state(const at::Generator& generator);
  void roll_back() const;

  std::vector<View> views_;
  std::vector<Range> ranges_;
  std::unordered_multimap<const c10::StorageImpl*, size_t> kept_;  ///< Indices into `ranges_`.
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::unordered_map<const c10::StorageImpl*, Read> reads_;
  bool saves_before_filling_ = false;
};

/// While it lives, the log keeps whatever this thread's ops are about to change: tensors from
/// before the watch, and any generator but torch's global ones. Watches nest.
class UndoLog::Watch {
 public:
  explicit Watch(UndoLog& undo_log);

 private:
  void begin(const dispatch::ObservedOp& op);
  void end(const dispatch::ObservedOp& op);
  void note_input(const at::Tensor& tensor, bool is_written);

  UndoLog& undo_log_;
  const dispatch::ObservedOp* op_ = nullptr;  ///< The outermost one that is running.
  std::vector<const c10::StorageImpl*> inputs_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> created_;
  dispatch::OpObserver observer_;
};

}  // namespace stoker::memory
