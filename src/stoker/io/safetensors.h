#pragma once

#include "stoker/core/state.h"
#include "stoker/core/tensors.h"
#include "stoker/io/file.h"

namespace stoker::io {

using Metadata = std::vector<std::pair<std::string, std::string>>;

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxDimensions = 64;

/// Whether the format has this type.
bool safetensors_can_hold(at::ScalarType type);

/// Whether the tensor's memory is its bytes in a file.
inline bool can_read_in_place(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) && !tensor.key_set().has(kInterceptKey) && tensor.is_contiguous();
}

/// A safetensors file in memory. It is a copy, so the tensors may change while it is written out.
class SafetensorsImage {
 public:
  /// The names must differ, and the tensors be strided and of types that the format has.
  SafetensorsImage(NamedTensors tensors, const Metadata& metadata);

  /// They begin at a page's boundary.
  std::string_view bytes() const { return bytes_; }

  /// Atomic and durable.
  void write(const Path& path) const;

 private:
  at::Tensor buffer_;
  std::string_view bytes_;
};

/// Writes the file that a SafetensorsImage would, without a copy of all the tensors.
void write_safetensors(const Path& path, NamedTensors tensors, const Metadata& metadata);

struct SafetensorsFile {
  NamedTensors tensors;
  Metadata metadata;
  uint32_t crc32c = 0;  ///< Of the whole file.
};

/// What becomes of the pages that reading a large file puts in the page cache. Dropping them as it
/// goes lets the kernel use the same few again, in place of as much memory as the tensors take.
enum class CachedPages { keep, drop };

/// Throws c10::ValueError, naming the file, if it breaks any rule of the format. It takes no more
/// memory for tensors than the file has bytes.
SafetensorsFile read_safetensors(const Path& path, CachedPages pages = CachedPages::keep);

}  // namespace stoker::io
