#include "stoker/io/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>
#include <fcntl.h>

#include <algorithm>
#include <array>

#include "stoker/core/errors.h"
#include "stoker/io/bytes.h"
#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"
#include "stoker/io/uncached_writer.h"

namespace stoker::io {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr int64_t kLengthBytes = sizeof(uint64_t);
/// A piece that has just been read is still in the CPU's cache when its checksum is taken.
constexpr size_t kReadPieceBytes = size_t{256} << 10;
constexpr size_t kSmallTensorBytes = size_t{64} << 10;
constexpr int64_t kDroppedAtOnceBytes = int64_t{16} << 20;

struct Type {
  std::string_view name;
  at::ScalarType type;
};

constexpr auto kTypes = std::to_array<Type>({
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"I16", at::kShort},
    {"U16", at::kUInt16},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"I32", at::kInt},
    {"U32", at::kUInt32},
    {"F32", at::kFloat},
    {"C64", at::kComplexFloat},
    {"F64", at::kDouble},
    {"I64", at::kLong},
    {"U64", at::kUInt64},
});

std::string header_for(const NamedTensors& tensors, const Metadata& metadata) {
  Json::Object entries{{std::string(kMetadataKey), Json::Object(metadata.begin(), metadata.end())}};
  constexpr int64_t kValuesOfEntry = 10;  // Beside its shape's.
  int64_t values = 3 + 2 * std::ssize(metadata);
  int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    values += kValuesOfEntry + tensor.dim();
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &Type::type);
    TORCH_CHECK_VALUE(type != kTypes.end(), "safetensors has no type for '", name, "', which is ",
                      tensor.scalar_type(), "; convert it");
    const int64_t begin = std::exchange(end, end + tensor.numel() * tensor.element_size());
    entries.emplace_back(
        name, Json::Object{{"dtype", std::string(type->name)},
                           {"shape", Json::Array(tensor.sizes().begin(), tensor.sizes().end())},
                           {"data_offsets", Json::Array{begin, end}}});
  }
  TORCH_CHECK_VALUE(values <= Json::kMaxValues, tensors.size(),
                    " tensors are too many for one safetensors header; stack the small ones");
  std::string text = Json(std::move(entries)).dump();
  text.append(-text.size() % 8, ' ');
  TORCH_CHECK_VALUE(std::ssize(text) <= kMaxHeaderBytes, "the names of ", tensors.size(),
                    " tensors do not fit a safetensors header of ", kMaxHeaderBytes, " bytes");
  return bytes_of<uint64_t>(text.size()) + text;
}

/// With the widest types first, every tensor is aligned.
void sort_for_file(NamedTensors& tensors) {
  std::ranges::sort(tensors, {}, [](const auto& named) {
    return std::pair(-named.second.element_size(), std::string_view(named.first));
  });
}

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  std::pair<int64_t, int64_t> range;
};

std::vector<int64_t> counts_in(const Json& description, std::string_view key) {
  std::vector<int64_t> counts;
  for (const Json& count : field<Json::Array>(description, key)) {
    counts.push_back(expect<int64_t>(&count, key));
    TORCH_CHECK_VALUE(counts.back() >= 0, "'", key, "' has ", counts.back());
  }
  return counts;
}

Entry read_entry(const std::string& name, const Json& description) {
  const auto& type_name = field<std::string>(description, "dtype");
  const auto* type = std::ranges::find(kTypes, type_name, &Type::name);
  TORCH_CHECK_VALUE(type != kTypes.end(), "the type '", type_name, "' is not supported");
  std::vector<int64_t> shape = counts_in(description, "shape");
  const std::vector<int64_t> offsets = counts_in(description, "data_offsets");
  TORCH_CHECK_VALUE(shape.size() <= kMaxDimensions, "it has over ", kMaxDimensions, " dimensions");
  TORCH_CHECK_VALUE(offsets.size() == 2, "'data_offsets' must be two numbers");

  auto bytes = static_cast<int64_t>(c10::elementSize(type->type));
  for (const int64_t size : shape) {
    TORCH_CHECK_VALUE(!c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes),
                      "its shape is too large");
  }
  if (std::ranges::count(shape, 0) > 0) bytes = 0;
  TORCH_CHECK_VALUE(offsets[1] - offsets[0] == bytes, "its shape needs ", bytes,
                    " bytes, but its offsets span ", offsets[1] - offsets[0]);
  return {name, type->type, std::move(shape), {offsets[0], offsets[1]}};
}

/// In the order of their data, which must cover `data_bytes` without a gap or an overlap.
std::vector<Entry> read_entries(const Json& header, int64_t data_bytes) {
  std::vector<Entry> entries;
  for (const auto& entry : expect<Json::Object>(&header, "the header")) {
    if (entry.first == kMetadataKey) continue;
    entries.push_back(in_context("tensor '" + entry.first + "'",
                                 [&] { return read_entry(entry.first, entry.second); }));
  }
  std::ranges::sort(entries, {}, &Entry::range);
  int64_t end = 0;
  for (const Entry& entry : entries) {
    TORCH_CHECK_VALUE(entry.range.first == end, "tensor '", entry.name, "' begins at ",
                      entry.range.first, ", but the one before it ends at ", end);
    end = entry.range.second;
  }
  TORCH_CHECK_VALUE(end == data_bytes, "its tensors need ", end, " bytes, but it has ", data_bytes,
                    end > data_bytes ? "; it is cut short" : "");
  return entries;
}

SafetensorsFile read_tensors(const File& file, CachedPages pages) {
  const std::string length_bytes = file.read(0, kLengthBytes);
  const auto length = number_at<uint64_t>(length_bytes);
  TORCH_CHECK_VALUE(length_bytes != "version ",
                    "it is a Git LFS pointer, and not the file itself; run `git lfs pull`");
  TORCH_CHECK_VALUE(length <= kMaxHeaderBytes, "its header claims ", length,
                    " bytes, and the limit is ", kMaxHeaderBytes, "; is it a safetensors file?");
  const std::string text = file.read(kLengthBytes, static_cast<int64_t>(length));
  const Json header = Json::parse(text);
  const int64_t start = kLengthBytes + std::ssize(text);

  SafetensorsFile result{.crc32c = crc32c(text, crc32c(length_bytes))};
  if (const Json* metadata = find(header, kMetadataKey); metadata && !metadata->is_null()) {
    for (const auto& [key, value] : expect<Json::Object>(metadata, kMetadataKey)) {
      result.metadata.emplace_back(key, expect<std::string>(&value, key));
    }
  }
  int64_t offset = start;
  int64_t dropped = 0;
  for (Entry& entry : read_entries(header, file.size() - start)) {
    const at::Tensor tensor = at::empty(entry.shape, entry.type);
    for (std::span rest(static_cast<char*>(tensor.data_ptr()), tensor.nbytes()); !rest.empty();) {
      const std::span piece = rest.first(std::min(rest.size(), kReadPieceBytes));
      file.read(offset, piece);
      result.crc32c = crc32c({piece.data(), piece.size()}, result.crc32c);
      rest = rest.subspan(piece.size());
      offset += std::ssize(piece);
      if (pages == CachedPages::drop && offset - dropped >= kDroppedAtOnceBytes) {
        posix_fadvise(file.descriptor(), 0, offset, POSIX_FADV_DONTNEED);
        dropped = offset;
      }
    }
    result.tensors.emplace_back(std::move(entry.name), tensor);
  }
  return result;
}

}  // namespace

bool safetensors_can_hold(at::ScalarType type) {
  return std::ranges::count(kTypes, type, &Type::type) > 0;
}

SafetensorsImage::SafetensorsImage(NamedTensors tensors, const Metadata& metadata) {
  sort_for_file(tensors);
  const std::string header = header_for(tensors, metadata);
  size_t size = header.size();
  for (const auto& named : tensors) size += named.second.nbytes();

  buffer_ = at::empty({static_cast<int64_t>(size + kPageBytes)}, at::kByte);
  char* next = static_cast<char*>(buffer_.data_ptr());
  next += -reinterpret_cast<uintptr_t>(next) % kPageBytes;
  bytes_ = {next, size};
  next += header.copy(next, header.size());
  for (const auto& [name, tensor] : tensors) {
    // torch's copy uses every thread, but takes microseconds to begin.
    if (tensor.nbytes() <= kSmallTensorBytes && can_read_in_place(tensor)) {
      std::copy_n(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes(), next);
    } else {
      at::from_blob(next, tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
    }
    next += tensor.nbytes();
  }
}

void SafetensorsImage::write(const Path& path) const {
  PendingFile file(path);
  file->write_uncached(bytes_);
  file.commit();
}

void write_safetensors(const Path& path, NamedTensors tensors, const Metadata& metadata) {
  sort_for_file(tensors);
  const std::string header = header_for(tensors, metadata);
  UncachedWriter file(path);
  file.write(header);
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor plain =
        can_read_in_place(tensor)
            ? tensor
            : at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
    file.write({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
  }
  file.commit();
}

SafetensorsFile read_safetensors(const Path& path, CachedPages pages) {
  const File file(path, File::Mode::read);
  return reading(path, [&] { return read_tensors(file, pages); });
}

}  // namespace stoker::io
