#pragma once

#include <unordered_map>

#include "stoker/memory/subject.h"

namespace stoker::memory {

/// What a forward pass may change, as it is now: the model's buffers and attributes, the weights
/// that it is known to write to, and the random generators.
class Rewind {
 public:
  explicit Rewind(const Subject& subject);

  /// An op is about to write to this tensor. If that is a weight's memory, it is kept from now on.
  void before_write(const at::Tensor& tensor);

  void restore() const;

  /// What the copies of a model's buffers take. Large ones cost nothing until they are written to.
  static int64_t bytes_for(const Model& model);

 private:
  struct Kept {
    at::Tensor live;
    at::Tensor memory;  ///< What it was a view of, in case its `data` is replaced.
    at::Tensor copy;    ///< Undefined for a weight that is only read.
  };

  const Subject& subject_;
  Stateful generators_;
  State generators_then_;
  std::function<void()> restore_attributes_;
  std::vector<Kept> kept_;
  std::unordered_multimap<const c10::StorageImpl*, size_t> uncopied_;  ///< Places in `kept_`.
};

}  // namespace stoker::memory
