#include "stoker/allocator/file_pages.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

namespace stoker::allocator {
namespace {

constexpr int kReadAndWrite = PROT_READ | PROT_WRITE;

/// Takes the space at once, so that no later write can fail. Returns the error, or 0.
int take_disk_space(int file, size_t first, size_t end) {
  int error = 0;
  do {
    error = end > first
                ? posix_fallocate(file, static_cast<off_t>(first), static_cast<off_t>(end - first))
                : 0;
  } while (error == EINTR);
  return error;
}

/// Returns the error, or 0.
int copy_whole_file(int from, int to, size_t bytes) {
  if (const int error = take_disk_space(to, 0, bytes)) return error;
  for (off64_t read = 0, written = 0; std::cmp_less(read, bytes);) {
    const ssize_t count = copy_file_range(from, &read, to, &written, bytes - read, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return count == 0 ? EIO : errno;
  }
  return 0;
}

}  // namespace

int open_unnamed(const Path& directory) {
  int file = open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file >= 0) return file;
  std::string name = directory / "stoker-spill-XXXXXX";  // For file systems without O_TMPFILE.
  file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

std::byte* FilePages::reserve(size_t bytes) {
  const int file = open_unnamed(directory_);
  void* base = file < 0 ? MAP_FAILED : mmap(nullptr, bytes, kReadAndWrite, MAP_SHARED, file, 0);
  if (base == MAP_FAILED) {
    error_ = errno;
    if (file >= 0) close(file);
    return nullptr;
  }
  madvise(base, bytes, MADV_DONTDUMP);
  return mappings_.emplace_back(Mapping{static_cast<std::byte*>(base), bytes, file}).base;
}

void FilePages::unreserve(std::byte* base, size_t bytes) {
  munmap(base, bytes);
  close(at(base)->file);
  mappings_.erase(at(base));
}

bool FilePages::commit(std::byte* base, size_t before, size_t after) {
  Mapping& mapping = *at(base);
  error_ = take_disk_space(mapping.file, before, after);
  if (error_ == 0) mapping.bytes = after;
  // A request that failed may have taken all the space that was left.
  if (error_ != 0 || (after < before && !has_children())) {
    std::ignore = ftruncate(mapping.file, static_cast<off_t>(mapping.bytes));
  }
  return error_ == 0;
}

const FilePages::Mapping* FilePages::holding(const void* pointer) const {
  for (const Mapping& mapping : mappings_) {
    if (pointer >= mapping.base && pointer < mapping.base + mapping.bytes) return &mapping;
  }
  return nullptr;
}

void FilePages::unmap_pages() const {
  if (is_inherited_) return;  // What this process wrote is in no file.
  for (const Mapping& mapping : mappings_) madvise(mapping.base, mapping.bytes, MADV_DONTNEED);
}

void FilePages::before_fork() {
  has_children();  // Closes the pipes of those that have ended.
  std::array<int, 2> ends{};
  if (is_inherited_ || mappings_.empty() || pipe2(ends.data(), O_CLOEXEC) != 0) return;
  children_.push_back(ends[0]);
  childs_end_ = ends[1];
}

void FilePages::after_fork_in_parent() {
  if (childs_end_ >= 0) close(std::exchange(childs_end_, -1));
}

void FilePages::after_fork_in_child() {
  forget_children();
  childs_end_ = -1;  // It stays open for as long as the process lives.
  if (std::exchange(is_inherited_, true)) return;
  for (const Mapping& mapping : mappings_) {
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(mapping.base, mapping.bytes, kReadAndWrite, flags, mapping.file, 0) == MAP_FAILED) {
      mprotect(mapping.base, mapping.bytes, PROT_READ);
    }
  }
}

bool FilePages::has_children() {
  std::erase_if(children_, [](int pipe) {
    pollfd end{pipe, 0, 0};
    const bool has_ended = poll(&end, 1, 0) == 1;
    if (has_ended) close(pipe);
    return has_ended;
  });
  return !children_.empty();
}

bool FilePages::leave_to_children() {
  forget_children();
  return std::ranges::all_of(mappings_, [&](Mapping& mapping) { return move_to_copy(mapping); });
}

/// The copy takes over the descriptor too, which other threads may be reading from.
bool FilePages::move_to_copy(Mapping& mapping) {
  const int copy = open_unnamed(directory_);
  error_ = copy < 0 ? errno : copy_whole_file(mapping.file, copy, mapping.bytes);
  if (error_ == 0 && mmap(mapping.base, mapping.capacity, kReadAndWrite, MAP_SHARED | MAP_FIXED,
                          copy, 0) == MAP_FAILED) {
    error_ = errno;
  }
  if (error_ == 0) {
    madvise(mapping.base, mapping.capacity, MADV_DONTDUMP);
    dup3(copy, mapping.file, O_CLOEXEC);
  }
  if (copy >= 0) close(copy);
  return error_ == 0;
}

void FilePages::forget_children() {
  for (const int pipe : std::exchange(children_, {})) close(pipe);
}

std::vector<FilePages::Mapping>::iterator FilePages::at(std::byte* base) {
  return std::ranges::find(mappings_, base, &Mapping::base);
}

}  // namespace stoker::allocator
