#include "stoker/io/lock.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <optional>
#include <set>

#include "stoker/io/checksum.h"

namespace stoker::io {
namespace {

/// The files that hold this process's locks. A forked child closes its copies, which would keep the
/// locks alive.
struct Holders {
  std::mutex mutex;
  std::set<std::optional<File>*> files;
};

Holders& holders() {
  static Holders& only = *[] {  // A lock may end while the process exits.
    pthread_atfork([] { holders().mutex.lock(); }, [] { holders().mutex.unlock(); },
                   [] {
                     for (std::optional<File>* file : holders().files) file->reset();
                     holders().mutex.unlock();
                   });
    return new Holders;
  }();
  return only;
}

void check_is_free(bool is_free, const Path& directory) {
  TORCH_CHECK(is_free, quoted(directory),
              " is in use by another run; stop that one, or give this one another directory");
}

}  // namespace

/// Its locks belong to the open file. POSIX's own belong to the process, and are dropped when
/// anything in it closes that file, as making a copy does.
class DirectoryLock::LockedFile {
 public:
  LockedFile(Path path, File::Mode mode) : path_(std::move(path)) {
    const std::scoped_lock guard(holders().mutex);
    file_.emplace(path_, mode);
    holders().files.insert(&file_);
  }

  ~LockedFile() {
    const std::scoped_lock guard(holders().mutex);
    // Outright, since a child that has only just been started still has its copy.
    flock whole{.l_type = F_UNLCK};
    control(F_OFD_SETLK, whole);
    holders().files.erase(&file_);
    file_.reset();
  }

  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;

  bool is_in_place() const { return file_ && is_at(*file_, path_); }

  /// These return false if another holder has it.
  bool take_whole() const {
    flock whole{.l_type = F_WRLCK};
    if (control(F_OFD_SETLK, whole)) return true;
    if (errno == EACCES || errno == EAGAIN) return false;
    TORCH_WARN("The file system of ", quoted(path_.parent_path()),
               " has no locks, so Stoker cannot tell if another run is using it.");
    return true;
  }

  /// A directory takes only shared locks, so this takes one, and then looks for anyone else's.
  bool take_byte(off_t byte) const {
    flock mine{.l_type = F_RDLCK, .l_start = byte, .l_len = 1};
    flock other{.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    return !control(F_OFD_SETLK, mine) || !control(F_OFD_GETLK, other) || other.l_type == F_UNLCK ||
           other.l_len != 1;
  }

 private:
  bool control(int command, flock& range) const {
    return file_ && fcntl(file_->descriptor(), command, &range) == 0;
  }

  Path path_;
  std::optional<File> file_;
};

DirectoryLock::DirectoryLock(const Path& directory) : directory_(absolute(directory)) {
  make_directories(directory_);
  lock_file_ = std::make_unique<LockedFile>(directory_ / ".lock", File::Mode::append);
  check_is_free(lock_file_->take_whole(), directory);
  // A byte of the parent stands for the name, and outlasts all that is in the directory.
  const Path real = canonical(directory_);
  if (access(real.parent_path().c_str(), R_OK) != 0) return;
  parent_ = std::make_unique<LockedFile>(real.parent_path(), File::Mode::read);
  check_is_free(parent_->take_byte(crc32c(real.filename().native())), directory);
}

DirectoryLock::~DirectoryLock() = default;

void DirectoryLock::renew() {
  if (lock_file_->is_in_place()) return;
  try {
    make_directories(directory_);
    auto fresh = std::make_unique<LockedFile>(directory_ / ".lock", File::Mode::append);
    TORCH_CHECK(fresh->take_whole(), quoted(directory_),
                " was replaced or removed, and another run has taken it since; give this one "
                "another directory");
    lock_file_ = std::move(fresh);
  } catch (const FileError&) {
    return;
  }
}

}  // namespace stoker::io
