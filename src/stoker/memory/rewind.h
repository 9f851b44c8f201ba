#pragma once

#include <unordered_map>

#include "stoker/core/host.h"
#include "stoker/core/model.h"

namespace stoker::memory {

/// What a forward pass may change, as it is now: the model's buffers and the random generators.
class Rewind {
 public:
  Rewind(ModelRef model, at::Device device, const std::shared_ptr<Host>& host);

  void restore() const;

  /// What the copies of a model's buffers take. Large ones cost nothing until they are written to.
  static int64_t bytes_for(const Model& model);

 private:
  struct Buffer {
    at::Tensor live;
    at::Tensor copy;
  };

  ModelRef model_;
  Stateful generators_;
  State generators_then_;
  std::unordered_map<std::string, Buffer> buffers_;
};

}  // namespace stoker::memory
