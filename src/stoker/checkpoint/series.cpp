#include "stoker/checkpoint/series.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>

#include "stoker/core/errors.h"

namespace stoker::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "update-";

std::string name_of(Place place) {
  const std::string digits = std::to_string(place.updates);
  return c10::str(kPrefix, std::string(8 - std::min<size_t>(digits.size(), 8), '0'), digits,
                  place.batches > 0 ? c10::str('+', place.batches) : "");
}

/// Nothing for a name that `name_of` does not give, so that users' copies are left alone.
std::optional<Place> place_named(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  Place place;
  const char* end = name.data() + name.size();
  const char* rest = std::from_chars(name.data() + kPrefix.size(), end, place.updates).ptr;
  if (rest != end) std::from_chars(rest + 1, end, place.batches);
  return name_of(place) == name ? std::optional(place) : std::nullopt;
}

bool says_best(const Path& directory) {
  return Manifest::try_read(directory).value_or(Manifest()).is_best;
}

Path set_aside(const Path& directory) {
  Path aside = directory.string() + ".damaged";
  for (int i = 2; fs::exists(aside); ++i) aside = c10::str(directory.string(), ".damaged-", i);
  fs::rename(directory, aside);
  return aside;
}

/// A directory that is replaced or removed during a save takes the half-written files with it.
void write_even_if_removed(const Snapshot& snapshot, const Path& directory) {
  try {
    snapshot.write(directory);
  } catch (const std::system_error& error) {
    // The other ranks have given up by now.
    if (error.code() != std::errc::no_such_file_or_directory || snapshot.ranks().size > 1) throw;
    snapshot.write(directory);
  }
}

}  // namespace

std::vector<Path> Series::directories() const {
  if (!fs::is_directory(folder_)) return {};
  std::map<Place, Path, std::greater<>> found;
  for (const Path& path : fs::directory_iterator(folder_)) {
    if (const std::optional<Place> place = place_named(path.filename())) found[*place] = path;
  }
  const auto paths = std::views::values(found);
  return {paths.begin(), paths.end()};
}

std::vector<Path> Series::checkpoints() const {
  std::vector<Path> found = directories();
  std::erase_if(found, std::not_fn(&Manifest::is_in));
  return found;
}

Place Series::place_of(const Path& checkpoint) {
  return place_named(checkpoint.filename()).value_or(Place());
}

std::optional<Path> Series::best() const {
  const std::vector<Path> all = checkpoints();
  const auto found = std::ranges::find_if(all, &says_best);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

std::optional<Loaded> Series::recover(const FrozenWeights& frozen) const {
  std::optional<Loaded> loaded;
  std::vector<Path> unfinished;
  std::vector<std::pair<Path, std::string>> damaged;
  for (const Path& directory : directories()) {
    if (!Manifest::is_in(directory)) {
      unfinished.push_back(directory);
      continue;
    }
    try {
      loaded = {directory, read(directory, {}, frozen)};
      break;
    } catch (const Damaged& error) {
      damaged.emplace_back(directory, message_of(error));
    }
  }
  TORCH_CHECK_VALUE(loaded || damaged.empty(), damaged.front().second,
                    ". No earlier one is whole; restore it from a copy, or move ",
                    io::quoted(folder_), " away to start again");

  const std::string instead = loaded ? "Resuming from " + io::quoted(loaded->directory) + "."
                                     : "Starting from the beginning.";
  for (const Path& directory : unfinished) {
    fs::remove_all(directory);
    TORCH_WARN("The save of ", io::quoted(directory), " never finished. ", instead);
  }
  for (const auto& [directory, fault] : damaged) {
    TORCH_WARN("Stoker found that ", fault, ". It is now ", io::quoted(set_aside(directory)), ". ",
               instead);
  }
  return loaded;
}

void Series::add(const Snapshot& snapshot, Place place, std::optional<int64_t> keep_last) const {
  const Path added = folder_ / name_of(place);
  try {
    write_even_if_removed(snapshot, added);
  } catch (...) {
    std::error_code ignored;
    fs::remove(added, ignored);  // Only if it is empty.
    throw;
  }
  if (!snapshot.ranks().leads() || !keep_last) return;
  int64_t to_keep = *keep_last;
  std::vector<Path> old = directories();
  std::erase_if(old, [&](const Path& directory) {
    return (Manifest::is_in(directory) && to_keep-- > 0) || directory == added;
  });
  // Finding the best reads manifests, of which a run that keeps all would have ever more.
  const std::optional<Path> kept_as_best = old.empty() ? std::nullopt : best();
  for (const Path& directory : old) {
    if (directory != kept_as_best) checkpoint::remove(directory);
  }
}

std::optional<Path> try_locate(const Path& path) {
  writer().wait();
  if (!fs::is_directory(path)) return std::nullopt;
  if (Manifest::is_in(path)) return path;
  const std::vector<Path> found = Series(path).checkpoints();
  return found.empty() ? std::nullopt : std::optional(found.front());
}

Path locate(const Path& path) {
  if (const std::optional<Path> found = try_locate(path)) return *found;
  throw FileError(fs::is_regular_file(path) ? ENOTDIR : ENOENT, "find a checkpoint in", path);
}

}  // namespace stoker::checkpoint
