#include "stoker/io/lock.h"

#include <c10/util/Exception.h>
#include <fcntl.h>

#include <cerrno>
#include <mutex>
#include <set>

namespace stoker::io {
namespace {

/// The system's locks belong to the whole process, and closing the file anywhere drops them. So
/// holders within the process are told apart before the file is opened.
struct Holders {
  std::mutex mutex;
  std::set<Path> paths;
};

Holders& holders() {
  static Holders& holders = *new Holders;  // A lock may end while the process exits.
  return holders;
}

}  // namespace

DirectoryLock::DirectoryLock(const Path& directory) {
  make_directories(directory);
  path_ = canonical(directory) / ".lock";
  const std::scoped_lock guard(holders().mutex);
  bool is_taken = holders().paths.contains(path_);
  if (!is_taken) {
    flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (fcntl(file_.emplace(path_, File::Mode::append).descriptor(), F_SETLK, &whole) != 0) {
      is_taken = errno == EACCES || errno == EAGAIN;
      if (!is_taken) {
        TORCH_WARN("The file system of ", quoted(directory),
                   " has no locks, so Stoker cannot tell if another run is using it.");
      }
    }
  }
  TORCH_CHECK(!is_taken, quoted(directory),
              " is in use by another run; stop that one, or give this one another directory");
  holders().paths.insert(path_);
}

DirectoryLock::~DirectoryLock() {
  const std::scoped_lock guard(holders().mutex);
  file_.reset();
  holders().paths.erase(path_);
}

}  // namespace stoker::io
