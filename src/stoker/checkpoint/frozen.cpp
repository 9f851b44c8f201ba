#include "stoker/checkpoint/frozen.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "stoker/checkpoint/shards.h"
#include "stoker/io/checksum.h"

namespace stoker::checkpoint {
namespace {

constexpr int64_t kFewestFrozenBytes = int64_t{64} << 10;
constexpr int64_t kVerifiedBytesPerSave = int64_t{1} << 30;
constexpr int64_t kVerifiedPieceBytes = int64_t{4} << 20;

/// An earlier file is kept while it and the weights that stand still have this much in common.
constexpr double kLeastInCommon = 0.875;

/// Ends the name of a weight's second version in the file, such as its average in fp32.
constexpr char kVariantMark = '#';

at::Tensor plain_copy(const at::Tensor& tensor, at::ScalarType type) {
  return at::empty(tensor.sizes(), type).copy_(tensor.detach());
}

std::string digest_in_place(const at::Tensor& tensor) {
  const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  return c10::str(tensor.scalar_type(), ' ', tensor.sizes(), ' ', io::to_hex(io::crc32c(bytes)));
}

std::string weight_of_variant(const std::string& name) {
  return name.substr(0, name.find_last_not_of(kVariantMark) + 1);
}

void find_by_name(const State& state, const std::unordered_set<std::string>& weights,
                  FrozenNames& found) {
  const auto* dict = state.as<State::Dict>();
  if (!dict) return;
  for (const auto& [key, entry] : *dict) {
    const std::optional<Shard> shard = Shard::in(entry);
    const at::Tensor* tensor = shard ? &shard->values : entry.as<at::Tensor>();
    if (!tensor) {
      find_by_name(entry, weights, found);
    } else if (tensor->defined() && weights.contains(key)) {
      found.try_emplace(identity_of(*tensor), key);
    }
  }
}

/// A weight's name and a digest. Digests are too short to tell thousands of weights apart alone.
using Version = std::pair<std::string, std::string>;

/// A tensor of a part that may go in the file.
struct Candidate {
  size_t part;
  std::string name;
  at::Tensor tensor;
  Version version;
};

std::vector<Candidate> candidates_in(const std::vector<io::EncodedState>& encoded,
                                     const FrozenNames& names) {
  std::vector<Candidate> candidates;
  NamedTensors tensors;
  for (size_t part = 0; part < encoded.size(); ++part) {
    for (const auto& [name, tensor] : encoded[part].tensors) {
      const auto weight = names.find(identity_of(tensor));
      if (weight == names.end()) continue;
      candidates.push_back({part, name, tensor, {weight->second, ""}});
      tensors.emplace_back(name, tensor);
    }
  }
  const std::vector<std::string> digests = digests_of(tensors);
  for (size_t i = 0; i < digests.size(); ++i) candidates[i].version.second = digests[i];
  return candidates;
}

/// Each version's name in the file.
std::map<Version, std::string> names_of_versions(const Manifest::Frozen& frozen) {
  std::map<Version, std::string> names;
  for (const auto& [name, digest] : frozen.digests) names[{weight_of_variant(name), digest}] = name;
  return names;
}

FrozenStore::Pending copy_of_versions(const std::map<Version, at::Tensor>& versions) {
  FrozenStore::Pending pending;
  io::EncodedState file;
  for (const auto& [version, tensor] : versions) {
    std::string name = version.first;
    while (!pending.frozen.digests.try_emplace(name, version.second).second) name += kVariantMark;
    file.tensors.emplace_back(name, tensor);
  }
  pending.image = io::image_of(file);
  return pending;
}

void move_to_frozen(const std::vector<Candidate>& candidates, const Manifest::Frozen& frozen,
                    std::vector<io::EncodedState>& encoded, std::vector<Manifest::Part>& parts) {
  const std::map<Version, std::string> stored = names_of_versions(frozen);
  for (const Candidate& candidate : candidates) {
    const auto found = stored.find(candidate.version);
    if (found != stored.end()) parts[candidate.part].frozen[candidate.name] = found->second;
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    std::erase_if(encoded[i].tensors,
                  [&](const auto& named) { return parts[i].frozen.contains(named.first); });
  }
}

bool try_to_link(const io::File& file, const Path& from, const Path& to) {
  if (link(from.c_str(), to.c_str()) != 0) return false;
  if (io::is_at(file, to)) return true;
  std::filesystem::remove(to);  // Another file has taken its name since it was opened.
  return false;
}

}  // namespace

std::vector<std::string> digests_of(const NamedTensors& tensors) {
  std::vector<std::string> digests(tensors.size());
  at::parallel_for(0, std::ssize(tensors), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const at::Tensor& tensor = tensors[i].second;
      if (io::can_read_in_place(tensor)) digests[i] = digest_in_place(tensor);
    }
  });
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i].second;
    if (digests[i].empty()) digests[i] = digest_in_place(plain_copy(tensor, tensor.scalar_type()));
  }
  return digests;
}

FrozenNames find_frozen(const State& parts, const NamedTensors& weights) {
  std::unordered_set<std::string> names;
  for (const auto& named : weights) {
    if (!named.first.ends_with(kVariantMark)) names.insert(named.first);
  }
  FrozenNames found;
  for (const char* part : {"model", "ema", "swa", "best", "training_weights"}) {
    if (const State* state = parts.find(part)) find_by_name(*state, names, found);
  }
  return found;
}

std::optional<NamedTensors> rebuild_frozen(const Manifest::Frozen& frozen,
                                           const std::vector<std::string>& names,
                                           const NamedTensors& weights) {
  const std::unordered_map<std::string, at::Tensor> live(weights.begin(), weights.end());
  NamedTensors rebuilt;
  for (const std::string& name : names) {
    const auto weight = live.find(weight_of_variant(name));
    if (weight == live.end()) return std::nullopt;
    const std::string& digest = frozen.digests.at(name);
    const at::Tensor& tensor = weight->second;
    const at::Tensor copy =
        plain_copy(tensor, digest.starts_with("Float ") ? at::kFloat : tensor.scalar_type());
    if (digest_in_place(copy) != digest) return std::nullopt;
    rebuilt.emplace_back(name, copy);
  }
  return rebuilt;
}

std::optional<FrozenStore::Pending> FrozenStore::take(const FrozenNames& names,
                                                      std::vector<io::EncodedState>& encoded,
                                                      std::vector<Manifest::Part>& parts) {
  if (names.empty()) return std::nullopt;
  const std::vector<Candidate> candidates = candidates_in(encoded, names);
  std::optional<Pending> pending = open_latest();
  const auto stored = names_of_versions(pending ? pending->frozen : Manifest::Frozen());

  // What has changed since the last save, as a teacher or a running mean has, will change again.
  std::map<Version, at::Tensor> still;
  int64_t bytes = 0;
  int64_t bytes_stored = 0;
  for (const auto& [part, name, tensor, version] : candidates) {
    const std::string last = std::exchange(digests_[parts[part].name + '/' + name], version.second);
    const bool is_stored = stored.contains(version);
    const bool stands_still = is_stored || last.empty() || last == version.second;
    if (!stands_still || !still.try_emplace(version, tensor).second) continue;
    bytes += static_cast<int64_t>(tensor.nbytes());
    if (is_stored) bytes_stored += static_cast<int64_t>(tensor.nbytes());
  }
  if (bytes < kFewestFrozenBytes) return std::nullopt;

  const int64_t most = std::max(bytes, pending ? pending->frozen.file.bytes : 0);
  if (!pending || static_cast<double>(bytes_stored) < kLeastInCommon * static_cast<double>(most)) {
    pending = copy_of_versions(still);
  }
  move_to_frozen(candidates, pending->frozen, encoded, parts);
  return pending;
}

std::optional<FrozenStore::Pending> FrozenStore::open_latest() const {
  if (!latest_) return std::nullopt;
  try {
    auto file = std::make_shared<const io::File>(latest_->path, io::File::Mode::read);
    if (file->size() != latest_->frozen.file.bytes ||
        last_write_time(latest_->path) != latest_->written) {
      return std::nullopt;
    }
    return Pending{latest_->frozen, std::nullopt, std::move(file), latest_->path};
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

Manifest::Frozen FrozenStore::write(const Pending& pending, const Path& path) {
  Manifest::Frozen frozen = pending.frozen;
  frozen.file.name = path.filename();
  if (pending.image) {
    frozen.file.bytes = std::ssize(pending.image->bytes());
    frozen.file.crc32c = io::to_hex(io::crc32c(pending.image->bytes()));
    pending.image->write(path);
    saves_unverified_ = 0;
    return frozen;
  }
  // Only reading it shows what a disk has lost.
  if (++saves_unverified_ * kVerifiedBytesPerSave >= frozen.file.bytes) verify(pending, nullptr);
  if (io::is_at(*pending.earlier, path)) return frozen;
  if (try_to_link(*pending.earlier, pending.earlier_path, path)) {
    io::sync_directory(path.parent_path());
  } else {
    io::PendingFile copy(path);
    verify(pending, &copy);
    copy.commit();
  }
  return frozen;
}

void FrozenStore::verify(const Pending& pending, io::PendingFile* copy) {
  std::optional<Latest> if_whole = std::exchange(latest_, std::nullopt);
  const io::File& file = *pending.earlier;
  const int64_t size = file.size();
  uint32_t checksum = 0;
  for (int64_t at = 0; at < size; at += kVerifiedPieceBytes) {
    const std::string piece = file.read(at, std::min(kVerifiedPieceBytes, size - at));
    posix_fadvise(file.descriptor(), at, std::ssize(piece), POSIX_FADV_DONTNEED);
    checksum = io::crc32c(piece, checksum);
    if (copy) (*copy)->write(piece);
  }
  if (io::to_hex(checksum) != pending.frozen.file.crc32c) {
    throw FileError(EIO, "share damaged frozen weights; the next save does without",
                    pending.earlier_path);
  }
  latest_ = std::move(if_whole);
  saves_unverified_ = 0;
}

void FrozenStore::remember(const Path& directory, const Manifest::Frozen& frozen) {
  const Path path = absolute(directory / frozen.file.name);
  std::error_code ignored;  // If it is gone already, the next save finds that out.
  latest_ = {frozen, path, last_write_time(path, ignored)};
}

}  // namespace stoker::checkpoint
