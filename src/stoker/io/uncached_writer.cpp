#include "stoker/io/uncached_writer.h"

#include <utility>

namespace stoker::io {
namespace {

constexpr size_t kWriterBufferBytes = size_t{8} << 20;

}  // namespace

UncachedWriter::UncachedWriter(const Path& path)
    : file_(path),
      buffer_(static_cast<char*>(std::aligned_alloc(kPageBytes, kWriterBufferBytes)), &std::free) {
  if (!buffer_) throw std::bad_alloc();
}

void UncachedWriter::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t taken = bytes.copy(buffer_.get() + used_, kWriterBufferBytes - used_);
    bytes.remove_prefix(taken);
    used_ += taken;
    if (used_ == kWriterBufferBytes) flush();
  }
}

void UncachedWriter::flush() { file_->write_uncached({buffer_.get(), std::exchange(used_, 0)}); }

void UncachedWriter::commit() {
  flush();
  file_.commit();
}

}  // namespace stoker::io
