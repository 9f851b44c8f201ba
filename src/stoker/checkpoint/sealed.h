#pragma once

// Every checkpoint must have all of a list that only grows, such as a run's history. So that a save
// does not cost ever more, the list's settled start is *sealed*: it is kept in a few tensors that
// never change, each in a file of its own, which later checkpoints link to.

#include <c10/util/FunctionRef.h>

#include <deque>
#include <map>

#include "stoker/checkpoint/manifest.h"
#include "stoker/core/state.h"

namespace stoker::checkpoint {

/// A tensor of these bytes, which nothing may write to. Copies of it are ordinary tensors.
at::Tensor sealed(std::string bytes, at::IntArrayRef sizes, at::ScalarType type);

/// A sealed tensor's memory, and the files that have it. Only the writer's thread may use those.
class Seal {
 public:
  /// Null for an ordinary tensor. It lives as long as the tensor.
  static Seal* of(const at::Tensor& tensor);

  /// Its file from the last save to `directory`, if that is untouched.
  std::optional<Manifest::File> file_in(const Path& directory) const;

  /// Puts its file at `path`. The caller syncs the directory.
  Manifest::File write(const at::Tensor& tensor, const Path& path, bool is_best) const;

  /// For a checkpoint that has been committed.
  void remember(const Path& directory, const Manifest::File& file, bool is_best);

 private:
  friend at::Tensor sealed(std::string bytes, at::IntArrayRef sizes, at::ScalarType type);

  struct Copy {
    bool is_untouched_at(const Path& place) const;

    Manifest::File file;
    Path path;
    std::filesystem::file_time_type written;
    bool is_best = false;
  };

  static void destroy(void* seal);

  /// Null if a save to `directory` is to write the file anew.
  const Copy* copy_to_link(const Path& directory) const;

  std::string bytes_;
  std::map<Path, std::deque<Copy>> copies_;  ///< The last two in each folder of checkpoints.
};

/// The blocks that a list's settled start is sealed in. Their lengths are falling powers of two, so
/// there are few of them, and an entry moves to a new one only each time that the list doubles.
class SealedBlocks {
 public:
  static constexpr int64_t kFewestEntries = 256;

  using Make = c10::function_ref<State(int64_t begin, int64_t end)>;

  /// Covers as many of the first `settled` entries as whole blocks can, and returns that number.
  /// Blocks from earlier calls are kept, so those entries must not have changed.
  int64_t cover(int64_t settled, Make make);

  const State::List& blocks() const { return blocks_; }

 private:
  State::List blocks_;
  std::vector<int64_t> ends_;
};

}  // namespace stoker::checkpoint
