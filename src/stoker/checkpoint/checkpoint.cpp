#include "stoker/checkpoint/checkpoint.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cctype>
#include <list>
#include <set>

#include "stoker/allocator/spill.h"
#include "stoker/checkpoint/sealed.h"
#include "stoker/core/errors.h"
#include "stoker/core/text.h"
#include "stoker/hardware/launcher.h"
#include "stoker/io/checksum.h"
#include "stoker/io/json_fields.h"
#include "stoker/io/lock.h"
#include "stoker/io/state_file.h"

namespace stoker::checkpoint {
namespace {

namespace fs = std::filesystem;

io::EncodedState encode_part(const std::string& name, const State& state) {
  return in_context("cannot save the part '" + name + "'", [&] { return io::encode(state); });
}

/// "model.safetensors", or "model.1.safetensors" while an earlier checkpoint has that name.
std::string free_name(const Path& directory, const std::string& part,
                      std::set<std::string>& taken) {
  std::string stem = lower_case(part.substr(0, 64));
  std::ranges::replace_if(stem, [](unsigned char c) { return c > 127 || !std::isalnum(c); }, '_');
  std::string name = stem + ".safetensors";
  for (int i = 1; fs::exists(directory / name) || !taken.insert(name).second; ++i) {
    name = c10::str(stem, '.', i, ".safetensors");
  }
  return name;
}

/// None for a damaged one: which files were its own is not known, so they stay.
std::vector<Path> files_of_checkpoint_in(const Path& directory) {
  const Manifest manifest = Manifest::try_read(directory).value_or(Manifest());
  std::vector<Path> files;
  for (const Manifest::Part& part : manifest.parts) {
    if (part.file) files.push_back(directory / part.file->name);
    for (const auto& sealed : part.sealed) files.push_back(directory / sealed.second.name);
  }
  if (manifest.frozen) files.push_back(directory / manifest.frozen->file.name);
  return files;
}

NamedTensors take_sealed(NamedTensors& tensors) {
  NamedTensors sealed;
  std::erase_if(tensors, [&](const auto& named) {
    if (!Seal::of(named.second)) return false;
    sealed.push_back(named);
    return true;
  });
  return sealed;
}

const char* other_folder(const std::optional<std::string>& in_use) {
  return in_use == "shards-a" ? "shards-b" : "shards-a";
}

Path folder_of_rank(const Path& shards, int64_t rank) { return shards / c10::str("rank-", rank); }

struct ShardFolder {
  std::string name;
  Json::Array checksums;  ///< Of each rank's manifest.
};

std::optional<ShardFolder> shards_of(const Manifest& manifest) {
  const auto part = std::ranges::find(manifest.parts, Manifest::kShards, &Manifest::Part::name);
  if (part == manifest.parts.end()) return std::nullopt;
  const auto& folder = io::field<std::string>(part->state, "folder");
  TORCH_CHECK_VALUE(other_folder(other_folder(folder)) == folder, "'", folder,
                    "' is not the name of a folder of shards");
  return ShardFolder{folder, io::field<Json::Array>(part->state, "ranks")};
}

std::optional<std::string> shards_folder_in(const Path& directory) {
  const auto shards = shards_of(Manifest::try_read(directory).value_or(Manifest()));
  return shards ? std::optional(shards->name) : std::nullopt;
}

void add_shards(Manifest& manifest, const Path& directory, const std::string& folder,
                int64_t ranks) {
  Json::Array checksums;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Path own = folder_of_rank(directory / folder, rank);
    TORCH_CHECK_VALUE(Manifest::is_in(own), "rank 0 cannot see what rank ", rank, " wrote in ",
                      directory, "; save to a directory that all machines share");
    const Manifest of_rank = Manifest::read(own);
    checksums.emplace_back(of_rank.crc32c);
    if (of_rank.frozen) manifest.has_frozen_shards = true;
  }
  manifest.parts.push_back(
      {Manifest::kShards, Json::Object{{"folder", folder}, {"ranks", checksums}}});
}

/// A rank's folder is whole by itself even if a half-finished copy left it from another save.
std::vector<Path> verified_folders_of_ranks(const Path& directory, const ShardFolder& shards) {
  std::vector<Path> folders;
  for (const Json& checksum : shards.checksums) {
    const int64_t rank = std::ssize(folders);
    const Path& own = folders.emplace_back(folder_of_rank(directory / shards.name, rank));
    TORCH_CHECK_VALUE(Manifest::is_in(own), "the shards of rank ", rank, " are missing");
    TORCH_CHECK_VALUE(Manifest::read(own).crc32c == io::expect<std::string>(&checksum, "ranks"),
                      "the shards of rank ", rank, " are from another save or another rank");
  }
  return folders;
}

State with_its_shards(const State& rest, const std::string& part,
                      const std::vector<Path>& folders_of_ranks) {
  std::vector<State> of_each_rank;
  for (const Path& own : folders_of_ranks) {
    if (const State read_there = read(own, {part}); read_there.find(part)) {
      of_each_rank.push_back(read_there[part]);
    }
  }
  return with_whole_tensors(rest, std::move(of_each_rank));
}

/// A checkpoint is read once, unless other ranks on this machine read it too.
io::CachedPages pages_of_checkpoints() {
  try {
    return launched_on_machine() > 1 ? io::CachedPages::keep : io::CachedPages::drop;
  } catch (const c10::ValueError&) {
    return io::CachedPages::keep;  // A fault of the environment must not be taken for damage.
  }
}

NamedTensors verified_tensors(const Path& directory, const Manifest::File& file) {
  const Path path = directory / file.name;
  TORCH_CHECK_VALUE(fs::exists(path), "'", file.name, "' is missing");
  TORCH_CHECK_VALUE(std::cmp_equal(fs::file_size(path), file.bytes), "'", file.name, "' has ",
                    fs::file_size(path), " bytes, but was written with ", file.bytes);
  io::SafetensorsFile read = io::read_safetensors(path, pages_of_checkpoints());
  TORCH_CHECK_VALUE(io::to_hex(read.crc32c) == file.crc32c, "'", file.name,
                    "' does not match its checksum");
  return std::move(read.tensors);
}

using TensorsByName = std::unordered_map<std::string, at::Tensor>;

/// One damaged file would spoil every checkpoint that shares it, were it not that the run's script
/// has the same weights.
TensorsByName frozen_tensors(const Path& directory, const Manifest& manifest, FrozenStore* store,
                             const NamedTensors& live) {
  std::set<std::string> used;
  for (const Manifest::Part& part : manifest.parts) {
    for (const auto& tensor : part.frozen) used.insert(tensor.second);
  }
  if (!manifest.frozen || used.empty()) return {};
  try {
    const NamedTensors tensors = verified_tensors(directory, manifest.frozen->file);
    if (store) store->remember(directory, *manifest.frozen);
    return {tensors.begin(), tensors.end()};
  } catch (const c10::ValueError& error) {
    if (live.empty()) throw;
    const auto rebuilt = rebuild_frozen(*manifest.frozen, {used.begin(), used.end()}, live);
    TORCH_CHECK_VALUE(rebuilt, message_of(error), ", and this model has a different base");
    TORCH_WARN("In the checkpoint ", io::quoted(directory), ", ", message_of(error),
               ". The model has the same frozen weights, so nothing is lost, and the next save ",
               "writes them anew.");
    return {rebuilt->begin(), rebuilt->end()};
  }
}

NamedTensors tensors_of(const Path& directory, const Manifest::Part& part,
                        const TensorsByName& frozen) {
  NamedTensors tensors = part.file ? verified_tensors(directory, *part.file) : NamedTensors();
  for (const auto& [name, stored_as] : part.frozen) {
    if (const auto found = frozen.find(stored_as); found != frozen.end()) {
      tensors.emplace_back(name, found->second);
    }
  }
  for (const auto& [name, file] : part.sealed) {
    const NamedTensors own = verified_tensors(directory, file);
    TORCH_CHECK_VALUE(own.size() == 1, "'", file.name, "' has ", own.size(),
                      " tensors, and not one");
    tensors.emplace_back(name, own.front().second);
  }
  return tensors;
}

void remember_shards(const FrozenWeights& frozen, const std::vector<Path>& folders_of_ranks) {
  if (!frozen.store_of_shards || frozen.rank >= std::ssize(folders_of_ranks)) return;
  const Path& own = folders_of_ranks[frozen.rank];
  const Manifest manifest = Manifest::read(own);
  if (manifest.frozen) frozen.store_of_shards->remember(own, *manifest.frozen);
}

}  // namespace

State gather(const Parts& parts) {
  State::Dict states;
  for (const Part& part : parts) states.emplace_back(part.name, part.object.save());
  return states;
}

void restore(const Parts& parts, const State& saved, const std::string& source) {
  Parts present;
  for (const Part& part : parts) {
    if (saved.find(part.name)) {
      present.push_back(part);
      continue;
    }
    TORCH_CHECK_VALUE(part.if_absent != Part::IfAbsent::refuse, source, " has no '", part.name,
                      "', but this run has; set the run up as it was when that was saved");
    if (part.if_absent == Part::IfAbsent::warn) {
      TORCH_WARN("'", part.name, "' starts afresh, since ", source, " does not have it.");
    }
  }

  const State before = gather(present).snapshot();
  try {
    for (const Part& part : present) {
      // Weights are also loaded with no run.
      const std::string target =
          part.name == "model" ? "the model" : "this run's '" + part.name + "'";
      in_context(c10::str(source, " does not fit ", target),
                 [&] { part.object.load(saved[part.name]); });
    }
  } catch (...) {
    // All of them, since loading one may have touched another, as a schedule does its optimizer.
    for (const Part& part : present) {
      try {
        part.object.load(before[part.name]);
      } catch (const std::exception& error) {
        TORCH_WARN("'", part.name, "' could not be put back as it was: ", message_of(error));
      }
    }
    throw;
  }
}

Snapshot::Snapshot(const State& parts, bool is_best, RankGroup ranks, const FrozenWeights& frozen)
    : ranks_(std::move(ranks)), manifest_{.is_best = is_best}, store_(frozen.store) {
  State::Dict own;
  std::vector<io::EncodedState> encoded;
  for (const auto& [name, state] : parts.dict()) {
    const WithoutShards part(state, /*looks=*/ranks_.size > 1);
    if (part.has_shards) own.emplace_back(name, part.own);
    if (!ranks_.leads()) continue;
    encoded.push_back(encode_part(name, part.rest));
    manifest_.parts.push_back({name, std::move(encoded.back().structure)});
    sealed_.push_back(take_sealed(encoded.back().tensors));
  }
  if (store_) frozen_ = store_->take(frozen.names, encoded, manifest_.parts);
  for (const io::EncodedState& part : encoded) {
    images_.emplace_back();
    if (!part.tensors.empty()) images_.back() = io::image_of(part);
  }
  if (own.empty()) return;
  own_shards_ = std::make_shared<Snapshot>(
      own, /*is_best=*/false, RankGroup(),
      FrozenWeights{.names = frozen.names, .store = frozen.store_of_shards});
}

/// The shards come first, so the one rename of the leader's manifest commits them all.
void Snapshot::write(const Path& directory) const {
  const allocator::UnmapGuard in_case_of_offload;
  std::optional<std::string> replaced;
  ranks_.together([&] {
    if (ranks_.leads()) replaced = shards_folder_in(directory);
    if (ranks_.leads() && own_shards_) fs::remove_all(directory / other_folder(replaced));
  });
  std::optional<std::string> folder;
  if (own_shards_) {
    folder = ranks_.all_gather_object(other_folder(replaced)).front();
    ranks_.together([&] { own_shards_->write(folder_of_rank(directory / *folder, ranks_.rank)); });
  }
  ranks_.together([&] {
    if (ranks_.leads()) write_files(directory, folder);
  });
  if (std::error_code ignored; replaced) fs::remove_all(directory / *replaced, ignored);
}

void Snapshot::write_locked(const Path& directory) const {
  std::optional<io::DirectoryLock> lock;
  ranks_.together([&] {
    if (ranks_.leads()) lock.emplace(directory);
  });
  write(directory);
}

void Snapshot::write_files(const Path& directory, const std::optional<std::string>& shards) const {
  io::make_directories(directory);
  const std::vector<Path> replaced = files_of_checkpoint_in(directory);
  for (const Path& path : fs::directory_iterator(directory)) {
    if (io::PendingFile::is_temporary(path)) fs::remove(path);
  }

  Manifest manifest = manifest_;
  std::list<io::PendingFile> files;
  std::set<std::string> names;
  for (size_t i = 0; i < images_.size(); ++i) {
    const std::optional<io::SafetensorsImage>& image = images_[i];
    if (!image) continue;
    const std::string name = free_name(directory, manifest.parts[i].name, names);
    manifest.parts[i].file = {name, std::ssize(image->bytes()),
                              io::to_hex(io::crc32c(image->bytes()))};
    files.emplace_back(directory / name)->write_uncached(image->bytes());
    files.back()->sync();
  }
  if (shards) add_shards(manifest, directory, *shards, ranks_.size);
  std::vector<Path> added;
  auto take_back = c10::make_scope_exit([&] {
    std::error_code ignored;
    for (const Path& path : added) fs::remove(path, ignored);
  });
  const auto add = [&](const char* stem) {
    return added.emplace_back(directory / free_name(directory, stem, names));
  };
  std::vector<std::pair<Seal*, Manifest::File>> seals;
  for (size_t i = 0; i < sealed_.size(); ++i) {
    for (const auto& [name, tensor] : sealed_[i]) {
      Seal* const seal = Seal::of(tensor);
      const std::optional<Manifest::File> kept = seal->file_in(directory);
      const Manifest::File file =
          kept ? *kept : seal->write(tensor, add("sealed"), manifest.is_best);
      names.insert(file.name);
      manifest.parts[i].sealed[name] = file;
      seals.emplace_back(seal, file);
    }
  }
  if (!added.empty()) io::sync_directory(directory);
  if (frozen_) {
    const auto kept = std::ranges::find_if(replaced, [&](const Path& path) {
      return frozen_->earlier && io::is_at(*frozen_->earlier, path);
    });
    manifest.frozen = store_->write(*frozen_, kept == replaced.end() ? add("frozen") : *kept);
    names.insert(manifest.frozen->file.name);
  }
  // The manifest is the last to be renamed, and that is the moment at which the save happens.
  files.emplace_back(directory / Manifest::kName)->write(manifest.text());
  files.back()->sync();
  take_back.release();
  for (io::PendingFile& file : files) file.commit();
  if (manifest.frozen) store_->remember(directory, *manifest.frozen);
  for (const auto& [seal, file] : seals) seal->remember(directory, file, manifest.is_best);
  for (const Path& path : replaced) {
    if (std::error_code ignored; !names.contains(path.filename())) fs::remove(path, ignored);
  }
}

void check_can_save(const State& parts) {
  Manifest manifest;
  for (const auto& [name, state] : parts.dict()) {
    manifest.parts.push_back({name, encode_part(name, state).structure});
  }
  manifest.text();
}

Worker& writer() {
  static Worker worker;
  return worker;
}

State read(const Path& directory, const std::vector<std::string>& only,
           const FrozenWeights& frozen) {
  State::Dict parts;
  Manifest manifest = Manifest::read(directory);
  try {
    const std::optional<ShardFolder> shards = shards_of(manifest);
    const auto ranks = shards ? verified_folders_of_ranks(directory, *shards) : std::vector<Path>();
    std::erase_if(manifest.parts, [&](const Manifest::Part& part) {
      return !only.empty() && std::ranges::count(only, part.name) == 0;
    });
    const TensorsByName shared = frozen_tensors(
        directory, manifest, only.empty() ? frozen.store.get() : nullptr, frozen.live);
    for (const Manifest::Part& part : manifest.parts) {
      State state = io::decode(part.state, tensors_of(directory, part, shared));
      if (shards) state = with_its_shards(state, part.name, ranks);
      parts.emplace_back(part.name, std::move(state));
    }
    if (only.empty()) remember_shards(frozen, ranks);
  } catch (const c10::ValueError& error) {
    throw Damaged(directory, message_of(error));
  }
  return parts;
}

void remove(const Path& directory) {
  fs::remove(directory / Manifest::kName);
  fs::remove_all(directory);
}

}  // namespace stoker::checkpoint
