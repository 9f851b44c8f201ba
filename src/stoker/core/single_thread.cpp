#include "stoker/core/single_thread.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

namespace stoker {
namespace {

void set_own_threads(int count) {
  static const auto set =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  if (set) set(count);
}

}  // namespace

// Asking comes first: torch sets a thread up at its first use, which would undo the change.
SingleThreadGuard::SingleThreadGuard() : threads_(at::get_num_threads()) { set_own_threads(1); }

SingleThreadGuard::~SingleThreadGuard() { set_own_threads(threads_); }

}  // namespace stoker
