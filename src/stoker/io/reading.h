#pragma once

#include <new>

#include "stoker/core/errors.h"
#include "stoker/io/file.h"

namespace stoker::io {

[[noreturn]] inline void refuse_for_memory(const Path& path) {
  C10_THROW_ERROR(ValueError,
                  "cannot read " + quoted(path) +
                      ": what it describes does not fit in memory; it is damaged, or needs more");
}

/// Runs `work`, which reads the file. If the file is not what it should be, or describes more than
/// the memory can hold, throws a c10::ValueError that names it.
template <class Work>
auto reading(const Path& path, const Work& work) {
  try {
    return in_context("cannot read " + quoted(path), work);
  } catch (const std::bad_alloc&) {
    refuse_for_memory(path);
  }
}

}  // namespace stoker::io
