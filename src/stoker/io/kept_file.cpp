#include "stoker/io/kept_file.h"

#include <sys/stat.h>

#include <algorithm>

namespace stoker::io {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 20;

std::unique_ptr<File> open_to_append(const Path& path) {
  make_directories(path.parent_path());
  return std::make_unique<File>(path, File::Mode::append);
}

bool is_start_of(const File& start, const File& whole) {
  const int64_t size = start.size();
  if (size > whole.size()) return false;
  for (int64_t at = 0; at < size; at += kPieceBytes) {
    const int64_t bytes = std::min(kPieceBytes, size - at);
    if (start.read(at, bytes) != whole.read(at, bytes)) return false;
  }
  return true;
}

}  // namespace

KeptFile::KeptFile(const Path& path) : path_(absolute(path)), file_(open_to_append(path_)) {}

void KeptFile::append(std::string_view bytes) {
  restore();
  file_->append_whole(bytes);
}

void KeptFile::restore() {
  if (is_at(*file_, path_)) return;
  std::unique_ptr<File> present = open_to_append(path_);
  // A network file system does not keep a file that another machine has removed.
  if (struct stat old{}; fstat(file_->descriptor(), &old) == 0 && is_start_of(*present, *file_)) {
    for (int64_t at = present->size(); at < old.st_size; at += kPieceBytes) {
      present->write(file_->read(at, std::min<int64_t>(kPieceBytes, old.st_size - at)));
    }
  }
  file_ = std::move(present);
}

bool KeptFile::ends_within_a_line() const {
  const int64_t size = file_->size();
  return size > 0 && file_->read(size - 1, 1) != "\n";
}

}  // namespace stoker::io
