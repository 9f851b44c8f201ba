#pragma once

// Records as JSON Lines. A value that is not finite is written as null, and read back as NaN.

#include <c10/util/FunctionRef.h>

#include "stoker/logging.h"

namespace stoker::logging {

inline constexpr const char* kLogName = "metrics.jsonl";
inline constexpr int64_t kMaxLogBytes = int64_t{1} << 32;
inline constexpr size_t kMaxLineBytes = size_t{1} << 20;

/// The keys of a line that are not metrics.
bool is_reserved(std::string_view name);

std::string line_of(const Record& record);

/// Calls `take` on each record. Returns how many lines were not records, such as a torn last one.
int64_t read_records(const Path& path, c10::function_ref<void(const Record&)> take);

/// The same for the records of `step` and later. Steps do not fall, so it reads only the file's
/// end.
void read_records_from(const Path& path, int64_t step, c10::function_ref<void(const Record&)> take);

/// Cuts the file before the first record past `step`, and any torn last line. What is cut is kept
/// in a file beside it, whose name ends in ".abandoned". It too reads only the end.
void rewind(const Path& path, int64_t step);

/// Finds each name's last step in files that grow, without reading any line twice.
class LastStepsReader {
 public:
  /// The file must not end within a line.
  const LastSteps& read(const Path& path);

 private:
  struct Known {
    LastSteps steps;
    int64_t bytes = 0;
    std::string ending;  ///< Of those bytes. A file that has been cut or edited since has another.
  };

  std::map<Path, Known> files_;
};

}  // namespace stoker::logging
