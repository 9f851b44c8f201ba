#include "stoker/allocator/spill.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "stoker/allocator/arena.h"
#include "stoker/allocator/file_pages.h"
#include "stoker/core/worker.h"
#include "stoker/hardware.h"

namespace stoker::allocator {

struct SpillFiles {
  explicit SpillFiles(const Path& directory) : pages(new FilePages(directory)) {}

  FilePages* pages;
  Arena arena{size_t{256} << 30, std::unique_ptr<Pages>(pages)};
  int64_t live_bytes = 0;
};

namespace {

thread_local Spill* current_spill = nullptr;

Path default_directory() {
  const std::string chosen = c10::utils::get_env("TMPDIR").value_or("");
  Path usual = chosen.empty() ? "/tmp" : chosen;
  struct statfs system{};
  const bool is_in_ram = statfs(usual.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC;
  return is_in_ram ? "/var/tmp" : usual;
}

struct Registry {
  static Registry& instance() {
    static Registry& registry = *new Registry;  // Tensors may be freed while the process exits.
    return registry;
  }

  Registry() {
    pthread_atfork([] { instance().before_fork(); }, [] { instance().after_fork_in_parent(); },
                   [] { instance().after_fork_in_child(); });
  }

  void before_fork() {
    mutex.lock();
    forker = std::this_thread::get_id();
    for (const SpillFiles& each : files) each.pages->before_fork();
  }

  void after_fork_in_parent() {
    for (const SpillFiles& each : files) each.pages->after_fork_in_parent();
    mutex.unlock();
  }

  void after_fork_in_child() {
    for (const SpillFiles& each : files) each.pages->after_fork_in_child();
    current_spill = nullptr;
    unmap_guards = copiers = 0;
    is_unmapper_running = false;
    mutex.unlock();
  }

  /// Comes before any change, so that children keep the values of their fork. It is put off while
  /// any other code may be writing, whose work would be lost.
  void separate_from_children() {
    std::unique_lock lock(mutex);
    if (unmap_guards > 0 || forker != std::this_thread::get_id()) return;
    forker = {};
    const FilePages* still_shared = nullptr;
    for (const SpillFiles& each : files) {
      FilePages& pages = *each.pages;
      if (each.live_bytes == 0 || !pages.has_children()) continue;
      while (copiers > 0) std::this_thread::yield();
      if (!pages.leave_to_children()) still_shared = &pages;
    }
    if (!still_shared) return;
    const int error = still_shared->error();
    lock.unlock();  // A host's handler of warnings may free tensors.
    TORCH_WARN(
        "A forked process will see its offloaded tensors change, since they could not be "
        "copied within ",
        io::quoted(still_shared->directory()), ": ", std::strerror(error));
  }

  /// Needs the mutex.
  void unmap_pages() {
    for (const SpillFiles& each : files) each.pages->unmap_pages();
  }

  void unmap_while_needed() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const std::scoped_lock lock(mutex);
      is_unmapper_running = unmap_guards > 0;
      if (!is_unmapper_running) return;
      unmap_pages();
    }
  }

  std::mutex mutex;
  std::list<Spill> spills;
  std::list<SpillFiles> files;  ///< Those of each spill.
  std::atomic<int64_t> blocks = 0;
  std::atomic<int> copiers = 0;  ///< Threads within `copy`.
  std::thread::id forker;        ///< The latest to fork, until it has separated from the children.
  int unmap_guards = 0;
  bool is_unmapper_running = false;
  Worker unmapper;
};

}  // namespace

Spill& Spill::in(const std::optional<Path>& directory) {
  const Path path = absolute(directory.value_or(default_directory())).lexically_normal();
  io::make_directories(path);
  const int file = open_unnamed(path);
  if (file < 0) throw FileError(errno, "make a file for offloading in the spill_dir", path);
  close(file);

  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  for (Spill& spill : registry.spills) {
    if (spill.directory() == path && !spill.files_->pages->is_inherited()) return spill;
  }
  return registry.spills.emplace_back(Spill(registry.files.emplace_back(path)));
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
  if (files_->pages->is_inherited()) return in(directory()).take(bytes);
  Registry& registry = Registry::instance();
  registry.separate_from_children();
  const std::scoped_lock lock(registry.mutex);
  void* pointer = files_->arena.allocate(bytes);
  if (!pointer) {
    throw FileError(files_->pages->error(),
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
  for (SpillFiles& files : registry.files) {
    const std::optional<size_t> bytes = files.arena.free(pointer);
    if (!bytes) continue;
    --registry.blocks;
    files.live_bytes -= static_cast<int64_t>(*bytes);
    if (files.live_bytes == 0 && !files.pages->is_inherited()) files.arena.release_free_pages();
    return true;
  }
  return false;
}

void Spill::copy(void* to, const void* from, size_t bytes) {
  const auto own_spill_of = [](const void* pointer) {
    const Spill* const holder = of(pointer);
    return holder && !holder->files_->pages->is_inherited() ? holder : nullptr;
  };
  const Spill* const source = own_spill_of(from);
  const Spill* const spill = source ? source : own_spill_of(to);
  if (!spill) return void(std::memcpy(to, from, bytes));
  const void* inside = source ? from : to;
  std::unique_lock lock(Registry::instance().mutex);
  const FilePages::Mapping mapping = *spill->files_->pages->holding(inside);
  ++Registry::instance().copiers;
  const auto done_copying = c10::make_scope_exit([] { --Registry::instance().copiers; });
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
  for (SpillFiles& files : registry.files) {
    if (!files.pages->is_inherited()) files.arena.release_free_pages();
  }
}

const Path& Spill::directory() const { return files_->pages->directory(); }

int64_t Spill::live_bytes() const {
  const std::scoped_lock lock(Registry::instance().mutex);
  return files_->live_bytes;
}

UnmapGuard::UnmapGuard() : is_needed_(current_spill || Registry::instance().blocks > 0) {
  if (!is_needed_) return;
  Registry& registry = Registry::instance();
  registry.separate_from_children();
  const std::scoped_lock lock(registry.mutex);
  ++registry.unmap_guards;
  if (std::exchange(registry.is_unmapper_running, true)) return;
  registry.unmapper.post([&registry] { registry.unmap_while_needed(); });
}

UnmapGuard::~UnmapGuard() {
  if (!is_needed_) return;
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  registry.unmap_guards = std::max(registry.unmap_guards - 1, 0);
  if (registry.unmap_guards == 0) registry.unmap_pages();
}

SpillGuard::SpillGuard(Spill* spill) : outer_(std::exchange(current_spill, spill)) {
  if (spill) unmapping_.emplace();
}

SpillGuard::~SpillGuard() { current_spill = outer_; }

Spill* SpillGuard::current() { return current_spill; }

}  // namespace stoker::allocator
