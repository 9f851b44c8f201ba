#include "stoker/runtime/spill.h"

#include <c10/util/env.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "stoker/core/text.h"
#include "stoker/core/worker.h"
#include "stoker/runtime/arena.h"

namespace stoker::runtime {
namespace {

thread_local Spill* diverted_to = nullptr;

Path default_directory() {
  const std::string chosen = c10::utils::get_env("TMPDIR").value_or("");
  Path usual = chosen.empty() ? "/tmp" : chosen;
  struct statfs system{};
  const bool is_in_ram = statfs(usual.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC;
  return is_in_ram ? "/var/tmp" : usual;
}

/// Negative, with errno set, on failure.
int open_unnamed(const Path& directory) {
  int file = open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file >= 0) return file;
  std::string name = directory / "stoker-spill-XXXXXX";  // For file systems without O_TMPFILE.
  file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

/// A file for each reservation.
class FilePages final : public Pages {
 public:
  struct Mapping {
    std::byte* base;
    int file;
    size_t bytes = 0;
  };

  explicit FilePages(Path directory) : directory(std::move(directory)) {}

  std::byte* reserve(size_t bytes) override {
    const int file = open_unnamed(directory);
    void* base =
        file < 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (base == MAP_FAILED) {
      error = errno;
      if (file >= 0) close(file);
      return nullptr;
    }
    madvise(base, bytes, MADV_DONTDUMP);
    return mappings.emplace_back(Mapping{static_cast<std::byte*>(base), file}).base;
  }

  void unreserve(std::byte* base, size_t bytes) override {
    munmap(base, bytes);
    close(at(base)->file);
    mappings.erase(at(base));
  }

  bool commit(std::byte* base, size_t before, size_t after) override {
    Mapping& mapping = *at(base);
    do {
      error = after > before ? posix_fallocate(mapping.file, static_cast<off_t>(before),
                                               static_cast<off_t>(after - before))
                             : 0;
    } while (error == EINTR);
    if (error == 0) mapping.bytes = after;
    // A request that failed may have taken all the space that was left.
    if (error != 0 || after < before) {
      std::ignore = ftruncate(mapping.file, static_cast<off_t>(mapping.bytes));
    }
    return error == 0;
  }

  void discard(std::byte* /*begin*/, size_t /*bytes*/) override {}

  const Mapping* holding(const void* pointer) const {
    for (const Mapping& mapping : mappings) {
      if (pointer >= mapping.base && pointer < mapping.base + mapping.bytes) return &mapping;
    }
    return nullptr;
  }

  const Path directory;
  std::vector<Mapping> mappings;
  int error = 0;  ///< Why the latest request was refused.

 private:
  std::vector<Mapping>::iterator at(std::byte* base) {
    return std::ranges::find(mappings, base, &Mapping::base);
  }
};

}  // namespace

struct Spill::Files {
  FilePages* pages;
  Arena arena{size_t{256} << 30, std::unique_ptr<Pages>(pages)};
  int64_t live_bytes = 0;
  /// A child of fork() shares its parent's files, and must neither reuse nor shorten them.
  bool is_inherited = false;
};

struct Spill::Registry {
  static Registry& instance() {
    static Registry& registry = *new Registry;  // Tensors may be freed while the process exits.
    return registry;
  }

  Registry() {
    pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                   [] {
                     for (Spill& spill : instance().spills) spill.files_->is_inherited = true;
                     diverted_to = nullptr;
                     instance().sweepers = 0;
                     instance().is_sweeper_running = false;
                     instance().mutex.unlock();
                   });
  }

  /// Needs the mutex. Dirty pages stay in the kernel's cache, so nothing is lost.
  void unmap_pages() {
    for (const Spill& spill : spills) {
      for (const auto& mapping : spill.files_->pages->mappings) {
        madvise(mapping.base, mapping.bytes, MADV_DONTNEED);
      }
    }
  }

  void sweep_while_needed() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const std::scoped_lock lock(mutex);
      is_sweeper_running = sweepers > 0;
      if (!is_sweeper_running) return;
      unmap_pages();
    }
  }

  std::mutex mutex;
  std::list<Spill> spills;
  std::atomic<int64_t> blocks = 0;
  int sweepers = 0;
  bool is_sweeper_running = false;
  Worker sweeper;
};

Spill::Spill(const Path& directory) : files_(new Files{new FilePages(directory)}) {}

Spill& Spill::in(const std::optional<Path>& directory) {
  const Path path = absolute(directory.value_or(default_directory())).lexically_normal();
  io::make_directories(path);
  const int trial = open_unnamed(path);
  if (trial < 0) throw FileError(errno, "make a file for offloading in the spill_dir", path);
  close(trial);

  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  for (Spill& spill : registry.spills) {
    if (spill.directory() == path && !spill.files_->is_inherited) return spill;
  }
  return registry.spills.emplace_back(Spill(path));
}

Spill* Spill::of(const void* pointer) {
  Registry& registry = Registry::instance();
  if (registry.blocks == 0) return nullptr;
  const std::scoped_lock lock(registry.mutex);
  for (Spill& spill : registry.spills) {
    if (spill.files_->pages->holding(pointer)) return &spill;
  }
  return nullptr;
}

void* Spill::take(size_t bytes) {
  if (files_->is_inherited) return in(directory()).take(bytes);
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  void* pointer = files_->arena.allocate(bytes);
  if (!pointer) {
    throw FileError(files_->pages->error,
                    c10::str("offload ", format_bytes(static_cast<double>(bytes)), " beside ",
                             format_bytes(static_cast<double>(files_->live_bytes)),
                             "; free some disk space, or choose another spill_dir than"),
                    directory());
  }
  files_->live_bytes += static_cast<int64_t>(bytes);
  ++registry.blocks;
  return pointer;
}

c10::DataPtr Spill::allocate(size_t bytes) {
  void* pointer = bytes == 0 ? nullptr : take(bytes);
  return {pointer, pointer, [](void* block) { give_back(block); }, c10::kCPU};
}

bool Spill::give_back(void* pointer) {
  Registry& registry = Registry::instance();
  if (registry.blocks == 0) return false;
  const std::scoped_lock lock(registry.mutex);
  for (const Spill& spill : registry.spills) {
    Files& files = *spill.files_;
    const std::optional<size_t> bytes = files.arena.free(pointer);
    if (!bytes) continue;
    --registry.blocks;
    files.live_bytes -= static_cast<int64_t>(*bytes);
    if (files.live_bytes == 0 && !files.is_inherited) files.arena.release_free_pages();
    return true;
  }
  return false;
}

void Spill::copy(void* to, const void* from, size_t bytes) {
  const Spill* const source = of(from);
  const Spill* const spill = source ? source : of(to);
  if (!spill) return void(std::memcpy(to, from, bytes));
  const void* inside = source ? from : to;
  std::unique_lock lock(Registry::instance().mutex);
  const FilePages::Mapping mapping = *spill->files_->pages->holding(inside);
  lock.unlock();

  const off_t start = static_cast<const std::byte*>(inside) - mapping.base;
  for (off_t done = 0; std::cmp_less(done, bytes);) {
    const ssize_t count =
        source ? pread(mapping.file, static_cast<char*>(to) + done, bytes - done, start + done)
               : pwrite(mapping.file, static_cast<const char*>(from) + done, bytes - done,
                        start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      throw FileError(count < 0 ? errno : EIO,
                      source ? "read from the spill_dir" : "write to the spill_dir",
                      spill->directory());
    }
    done += count;
  }
}

void Spill::release_free_space() {
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  for (const Spill& spill : registry.spills) {
    if (!spill.files_->is_inherited) spill.files_->arena.release_free_pages();
  }
}

const Path& Spill::directory() const { return files_->pages->directory; }

int64_t Spill::live_bytes() const {
  const std::scoped_lock lock(Registry::instance().mutex);
  return files_->live_bytes;
}

Sweeping::Sweeping() : is_needed_(diverted_to || Spill::Registry::instance().blocks > 0) {
  if (!is_needed_) return;
  Spill::Registry& registry = Spill::Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  ++registry.sweepers;
  if (std::exchange(registry.is_sweeper_running, true)) return;
  registry.sweeper.post([&registry] { registry.sweep_while_needed(); });
}

Sweeping::~Sweeping() {
  if (!is_needed_) return;
  Spill::Registry& registry = Spill::Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  registry.sweepers = std::max(registry.sweepers - 1, 0);
  if (registry.sweepers == 0) registry.unmap_pages();
}

Diversion::Diversion(Spill* spill) : outer_(std::exchange(diverted_to, spill)) {
  if (spill) sweeping_.emplace();
}

Diversion::~Diversion() { diverted_to = outer_; }

Spill* Diversion::current() { return diverted_to; }

}  // namespace stoker::runtime
