#include "stoker/checkpoint/sealed.h"

#include <ATen/ops/from_blob.h>

#include <bit>

#include "stoker/io/checksum.h"
#include "stoker/io/state_file.h"

namespace stoker::checkpoint {
namespace {

Path whole_path_of(const Path& directory) {
  return (absolute(directory) / "").lexically_normal().parent_path();
}

}  // namespace

at::Tensor sealed(std::string bytes, at::IntArrayRef sizes, at::ScalarType type) {
  auto seal = std::make_unique<Seal>();
  seal->bytes_ = std::move(bytes);
  void* const data = seal->bytes_.data();
  return at::for_blob(data, sizes)
      .context(seal.release(), &Seal::destroy)
      .options(type)
      .make_tensor();
}

void Seal::destroy(void* seal) { delete static_cast<Seal*>(seal); }

Seal* Seal::of(const at::Tensor& tensor) {
  if (!io::can_read_in_place(tensor)) return nullptr;
  return tensor.storage().data_ptr().cast_context<Seal>(&destroy);
}

bool Seal::Copy::is_untouched_at(const Path& place) const {
  std::error_code failure;  // Then neither answer is a file's.
  return std::cmp_equal(file_size(place, failure), file.bytes) &&
         last_write_time(place, failure) == written;
}

std::optional<Manifest::File> Seal::file_in(const Path& directory) const {
  const Path own = whole_path_of(directory);
  const auto found = copies_.find(own.parent_path());
  if (found == copies_.end()) return std::nullopt;
  const Copy& last = found->second.back();
  if (last.path.parent_path() != own || !last.is_untouched_at(last.path)) return std::nullopt;
  return last.file;
}

/// A run goes back a checkpoint if one is damaged, so neighbours must not share a file. Each links
/// to the one before the last, unless only the last is kept.
const Seal::Copy* Seal::copy_to_link(const Path& directory) const {
  const auto found = copies_.find(whole_path_of(directory).parent_path());
  if (found == copies_.end() || found->second.size() < 2) return nullptr;
  const Copy& older = found->second.front();
  const Copy& newer = found->second.back();
  std::error_code ignored;
  if (!exists(older.path, ignored)) return &newer;
  return equivalent(older.path, newer.path, ignored) ? nullptr : &older;
}

Manifest::File Seal::write(const at::Tensor& tensor, const Path& path, bool is_best) const {
  const Copy* const copy = copy_to_link(path.parent_path());
  // The best is kept until there is a better, so it may become any later checkpoint's neighbour.
  if (copy && (is_best || !copy->is_best)) {
    std::error_code failure;
    create_hard_link(copy->path, path, failure);
    if (!failure && copy->is_untouched_at(path)) {
      return {path.filename(), copy->file.bytes, copy->file.crc32c};
    }
  }
  const io::SafetensorsImage image = io::image_of({.tensors = {{"values", tensor}}});
  image.write(path);  // In place of any link, and not through it.
  return {path.filename(), std::ssize(image.bytes()), io::to_hex(io::crc32c(image.bytes()))};
}

void Seal::remember(const Path& directory, const Manifest::File& file, bool is_best) {
  const Path own = whole_path_of(directory);
  std::deque<Copy>& copies = copies_[own.parent_path()];
  std::erase_if(copies, [&](const Copy& copy) { return copy.path.parent_path() == own; });
  std::error_code ignored;  // If it is gone already, the next save finds that out.
  copies.push_back({file, own / file.name, last_write_time(own / file.name, ignored), is_best});
  if (copies.size() > 2) copies.pop_front();
}

int64_t SealedBlocks::cover(int64_t settled, Make make) {
  const auto keep_first = [&](size_t count) {
    blocks_.resize(count);
    ends_.resize(count);
  };
  int64_t begin = 0;
  size_t block = 0;
  for (; settled - begin >= kFewestEntries; begin = ends_[block++]) {
    const auto end = begin + static_cast<int64_t>(std::bit_floor<uint64_t>(settled - begin));
    if (block < ends_.size() && ends_[block] == end) continue;
    keep_first(block);
    blocks_.push_back(make(begin, end));
    ends_.push_back(end);
  }
  keep_first(block);
  return begin;
}

}  // namespace stoker::checkpoint
