#include "stoker/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace stoker::io {
namespace {

constexpr std::string_view kTemporaryEnding = ".stoker-partial";

int flags_for(File::Mode mode) {
  switch (mode) {
    case File::Mode::replace: return O_WRONLY | O_CREAT | O_TRUNC;
    case File::Mode::append: return O_RDWR | O_CREAT | O_APPEND;
    case File::Mode::read: break;
  }
  return O_RDONLY | O_NONBLOCK;  // So that opening a pipe does not wait for a writer.
}

Path directory_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

/// The name is the same each time, so that what a kill leaves behind does not pile up.
Path temporary_for(const Path& path) {
  if (std::error_code ignored; is_directory(path, ignored)) throw FileError(EISDIR, "write", path);
  make_directories(directory_of(path));
  return directory_of(path) / c10::str(".", path.filename().string(), kTemporaryEnding);
}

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

std::string quoted(const Path& path) { return "'" + path.string() + "'"; }

File::File(Path path, Mode mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags_for(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw FileError(errno, mode == Mode::read ? "read" : "write", path_);
}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw FileError(errno, "read", path_);
  if (S_ISDIR(status.st_mode)) throw FileError(EISDIR, "read", path_);
  return status.st_size;
}

void File::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError(errno, "read", path_);
    TORCH_CHECK_VALUE(count > 0, "it is cut short at byte ", offset);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string File::read(int64_t offset, int64_t size) const {
  TORCH_CHECK_VALUE(offset >= 0 && size >= 0 && size <= this->size() - offset, "it has ",
                    this->size(), " bytes, and so is cut short or damaged");
  std::string bytes(size, '\0');
  read(offset, bytes);
  return bytes;
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError(errno, "write", path_);
    bytes.remove_prefix(count);
  }
}

void File::write_uncached(std::string_view bytes) {
  // Whatever goes wrong here is left to the ordinary write, which succeeds or says why not.
  if (fcntl(descriptor_, F_SETFL, O_DIRECT) == 0) {
    while (bytes.size() >= kPageBytes) {
      const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size() & ~(kPageBytes - 1));
      if (count <= 0) break;
      bytes.remove_prefix(count);
    }
    fcntl(descriptor_, F_SETFL, 0);
  }
  write(bytes);
}

void File::append_whole(std::string_view bytes) {
  const int64_t before = size();
  try {
    write(bytes);
  } catch (const FileError&) {
    truncate(before);
    throw;
  }
}

void File::truncate(int64_t size) {
  if (ftruncate(descriptor_, size) != 0) throw FileError(errno, "write", path_);
}

void File::sync() {
  // Some file systems cannot sync a directory, or anything.
  if (fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) {
    throw FileError(errno, "write", path_);
  }
}

bool is_at(const File& file, const Path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.descriptor(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

std::string read_file(const Path& path, int64_t limit) {
  const File file(path, File::Mode::read);
  TORCH_CHECK_VALUE(file.size() <= limit, "it has ", file.size(), " bytes, and the limit is ",
                    limit);
  return file.read(0, file.size());
}

void sync_directory(const Path& directory) { File(directory, File::Mode::read).sync(); }

void make_directories(const Path& directory) {
  std::error_code ignored;
  if (is_directory(directory, ignored)) return;
  const Path parent = directory_of(directory);
  if (parent != directory) make_directories(parent);
  if (mkdir(directory.c_str(), 0777) != 0) {
    const int code = errno == EEXIST ? ENOTDIR : errno;
    if (!is_directory(directory, ignored)) throw FileError(code, "make the directory", directory);
  }
  sync_directory(parent);
}

PendingFile::PendingFile(Path path)
    : path_(std::move(path)),
      temporary_(temporary_for(path_)),
      file_(temporary_, File::Mode::replace) {}

PendingFile::~PendingFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void PendingFile::commit() {
  file_.sync();
  // A copy of the directory that has taken its place has a file of this name, but half written.
  if (!is_at(file_, temporary_)) throw FileError(ENOENT, "write", path_);
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) throw FileError(errno, "write", path_);
  temporary_.clear();
  sync_directory(directory_of(path_));
}

bool PendingFile::is_temporary(const Path& path) {
  return path.native().ends_with(kTemporaryEnding);
}

void write_atomically(const Path& path, std::string_view bytes) {
  PendingFile file(path);
  file->write(bytes);
  file.commit();
}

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
