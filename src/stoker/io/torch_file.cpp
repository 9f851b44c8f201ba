#include "stoker/io/torch_file.h"

#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>
#include <c10/util/safe_numerics.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>

#include "stoker/core/tensors.h"
#include "stoker/io/bytes.h"
#include "stoker/io/file.h"
#include "stoker/io/pickle.h"
#include "stoker/io/safetensors.h"
#include "stoker/io/uncached_writer.h"
#include "stoker/io/zip.h"

namespace stoker::io {
namespace {

/// `torch.save` names an older element type by its class of storage, and a newer one by its dtype.
struct TorchType {
  bool is_storage() const { return name.ends_with("Storage"); }

  std::string_view name;
  c10::ScalarType type;
};

inline constexpr auto kTorchTypes = std::to_array<TorchType>({
    {"BoolStorage", c10::kBool},
    {"ByteStorage", c10::kByte},
    {"CharStorage", c10::kChar},
    {"ShortStorage", c10::kShort},
    {"IntStorage", c10::kInt},
    {"LongStorage", c10::kLong},
    {"HalfStorage", c10::kHalf},
    {"BFloat16Storage", c10::kBFloat16},
    {"FloatStorage", c10::kFloat},
    {"DoubleStorage", c10::kDouble},
    {"ComplexFloatStorage", c10::kComplexFloat},
    {"ComplexDoubleStorage", c10::kComplexDouble},
    {"float8_e4m3fn", c10::kFloat8_e4m3fn},
    {"float8_e5m2", c10::kFloat8_e5m2},
    {"uint16", c10::kUInt16},
    {"uint32", c10::kUInt32},
    {"uint64", c10::kUInt64},
});

using Node = Pickle::Node;
using Kind = Node::Kind;

const Node& item(const Node& node, size_t index, Kind kind) {
  TORCH_CHECK_VALUE(index < node.items.size() && node.items[index]->kind == kind,
                    "a tensor's description is damaged");
  return *node.items[index];
}

int64_t count_at(const Node& node, size_t index) {
  const int64_t count = item(node, index, Kind::integer).integer;
  TORCH_CHECK_VALUE(count >= 0, "a tensor's description has ", count);
  return count;
}

std::vector<int64_t> counts_of(const Node& list) {
  TORCH_CHECK_VALUE(list.items.size() <= kMaxDimensions, "a tensor has over ", kMaxDimensions,
                    " dimensions");
  std::vector<int64_t> counts(list.items.size());
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = count_at(list, i);
  return counts;
}

at::ScalarType type_named(const Node& name) {
  const auto* found = std::ranges::find_if(kTorchTypes, [&](const TorchType& type) {
    return name.text == c10::str("torch.", type.name);
  });
  TORCH_CHECK_VALUE(found != kTorchTypes.end(), "the type ", name.text, " is not supported");
  return found->type;
}

[[noreturn]] void refuse(const std::string& name) {
  C10_THROW_ERROR(ValueError, "it holds a " + printable(name) +
                                  ", and not just tensors and plain values; save only "
                                  "model.state_dict() in it");
}

class Reader {
 public:
  explicit Reader(const ZipReader& archive) : archive_(&archive) {}

  State read(const Node& node, int depth) {
    // A pickle can name one list many times over, or within itself.
    spent_ += sizeof(State) + node.text.size();
    TORCH_CHECK_VALUE(depth <= State::kMaxDepth, "it is nested over ", State::kMaxDepth, " deep");
    TORCH_CHECK_VALUE(spent_ <= kMaxHeaderBytes, "its values take over ", kMaxHeaderBytes,
                      " bytes");
    switch (node.kind) {
      case Kind::none: return {};
      case Kind::flag: return node.integer != 0;
      case Kind::integer: return node.integer;
      case Kind::real: return node.real;
      case Kind::text: return node.text;
      case Kind::list: return list(node, depth + 1);
      case Kind::dict: return dict(node, depth + 1);
      case Kind::call: return call(node, depth + 1);
      case Kind::name: refuse(node.text);
      case Kind::persistent: break;
    }
    refuse("storage");
  }

 private:
  State list(const Node& node, int depth) {
    State::List entries;
    for (const Node* entry : node.items) entries.push_back(read(*entry, depth));
    return entries;
  }

  State dict(const Node& node, int depth) {
    State::Dict entries;
    for (size_t i = 0; i < node.items.size(); i += 2) {
      const State key = read(*node.items[i], depth);
      entries.emplace_back(key.as<std::string>() ? key.text() : key.describe(),
                           read(*node.items[i + 1], depth));
    }
    return entries;
  }

  State call(const Node& node, int depth) {
    const std::string& name = node.items[0]->text;
    const Node& arguments = *node.items[1];
    if (name == "torch._utils._rebuild_parameter")
      return read(item(arguments, 0, Kind::call), depth);
    if (name == "torch._utils._rebuild_tensor_v2") return tensor(arguments, /*is_typed=*/true);
    if (name == "torch._utils._rebuild_tensor_v3") return tensor(arguments, /*is_typed=*/false);
    refuse(name);
  }

  /// (storage, offset, sizes, strides, requires_grad, hooks, [dtype], [flags]).
  at::Tensor tensor(const Node& arguments, bool is_typed) {
    const Node& id = item(item(arguments, 0, Kind::persistent), 0, Kind::list);
    const at::ScalarType type =
        type_named(is_typed ? item(id, 1, Kind::name) : item(arguments, 6, Kind::name));
    const at::Tensor& bytes = storage(item(id, 2, Kind::text).text);
    const int64_t offset = count_at(arguments, 1);
    const std::vector<int64_t> sizes = counts_of(item(arguments, 2, Kind::list));
    const std::vector<int64_t> strides = counts_of(item(arguments, 3, Kind::list));
    TORCH_CHECK_VALUE(sizes.size() == strides.size(), "a tensor's description is damaged");
    const size_t flags = is_typed ? 6 : 7;
    TORCH_CHECK_VALUE(arguments.items.size() <= flags || arguments.items[flags]->items.empty(),
                      "a tensor is a conjugate or negative view; resolve it before saving");
    spent_ += sizeof(at::TensorImpl) + 16 * sizes.size();
    if (std::ranges::count(sizes, 0) > 0) return at::empty(sizes, type);

    const int64_t elements = bytes.numel() / static_cast<int64_t>(c10::elementSize(type));
    int64_t room = elements - 1 - offset;
    for (size_t i = 0; i < sizes.size() && room >= 0; ++i) {
      int64_t reach = 0;
      room = c10::mul_overflows(sizes[i] - 1, strides[i], &reach) ? -1 : room - reach;
    }
    TORCH_CHECK_VALUE(room >= 0, "a tensor reaches beyond its storage");
    return at::empty({0}, type).set_(bytes.storage(), offset, sizes, strides);
  }

  const at::Tensor& storage(const std::string& key) {
    at::Tensor& bytes = storages_[key];
    if (!bytes.defined()) {
      bytes = at::empty({archive_->size_of("data/" + key)}, at::kByte);
      archive_->read("data/" + key, {static_cast<char*>(bytes.data_ptr()), bytes.nbytes()});
    }
    return bytes;
  }

  const ZipReader* archive_;
  std::unordered_map<std::string, at::Tensor> storages_;
  size_t spent_ = 0;
};

const Node* dict_under(const Node& node, std::string_view key) {
  for (size_t i = 0; node.kind == Kind::dict && !key.empty() && i < node.items.size(); i += 2) {
    if (node.items[i]->text == key && node.items[i + 1]->kind == Kind::dict)
      return node.items[i + 1];
  }
  return nullptr;
}

State read_archive(const File& file, std::string_view only) {
  TORCH_CHECK_VALUE(file.read(0, 2) == "PK",
                    "it is not a file of torch.save, or is from before torch 1.6; if so, load it "
                    "and save it again");
  const ZipReader archive(file);
  TORCH_CHECK_VALUE(!archive.contains("constants.pkl"),
                    "it is a TorchScript or torch::save archive; open it with torch::load");
  TORCH_CHECK_VALUE(!archive.contains("byteorder") || archive.read("byteorder") == "little",
                    "its numbers are big-endian; load it with torch and save it again");
  TORCH_CHECK_VALUE(archive.size_of("data.pkl") <= kMaxHeaderBytes, "its pickle has over ",
                    kMaxHeaderBytes, " bytes");
  const Pickle pickle(archive.read("data.pkl"));
  if (const Node* entry = dict_under(pickle.root(), only)) {
    return State::Dict{{std::string(only), Reader(archive).read(*entry, 1)}};
  }
  return Reader(archive).read(pickle.root(), 0);
}

/// Writes protocol 2, whose opcodes Python's `pickletools` describes. LibTorch's own pickler tags
/// dicts in a way that `weights_only` refuses.
class Pickler {
 public:
  explicit Pickler(const State& state) {
    std::visit(*this, state.value());
    text += '.';
  }

  void operator()(std::monostate /*none*/) { text += 'N'; }
  void operator()(bool flag) { text += flag ? '\x88' : '\x89'; }
  void operator()(int64_t whole) { text += "\x8a\x08" + bytes_of(whole); }

  void operator()(double real) {
    const std::string bytes = bytes_of(real);
    text += 'G' + std::string(bytes.rbegin(), bytes.rend());
  }

  void operator()(const std::string& string) {
    text += 'X' + bytes_of<uint32_t>(string.size()) + string;
  }

  void operator()(const State::List& list) {
    text += "](";
    for (const State& entry : list) std::visit(*this, entry.value());
    text += 'e';
  }

  void operator()(const State::Dict& dict) {
    text += "}(";
    for (const auto& [key, entry] : dict) {
      (*this)(key);
      std::visit(*this, entry.value());
    }
    text += 'u';
  }

  void operator()(const at::Tensor& given) {
    const auto* type = std::ranges::find(kTorchTypes, given.scalar_type(), &TorchType::type);
    TORCH_CHECK_VALUE(type != kTorchTypes.end() && given.layout() == at::kStrided,
                      "cannot write a ", given.toString(),
                      " as torch.save does; use a .safetensors file");
    const auto [key, is_new] = keys_.try_emplace(identity_of(given), storages.size());
    if (is_new) storages.push_back(given.detach().resolve_conj().resolve_neg().cpu().contiguous());
    const at::Tensor& tensor = storages[key->second];

    const bool is_typed = type->is_storage();
    global("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    text += "((";
    (*this)(std::string("storage"));
    is_typed ? global("torch", type->name) : global("torch.storage", "UntypedStorage");
    (*this)(std::to_string(key->second));
    (*this)(std::string("cpu"));
    (*this)(tensor.numel() * (is_typed ? 1 : tensor.element_size()));
    text += "tQ";
    (*this)(int64_t{0});
    tuple(tensor.sizes());
    tuple(tensor.strides());
    (*this)(false);
    global("collections", "OrderedDict");
    text += ")R";
    if (!is_typed) global("torch", type->name);
    text += "tR";
  }

  std::string text = "\x80\x02";
  std::vector<at::Tensor> storages;

 private:
  void global(std::string_view module, std::string_view name) {
    text += c10::str('c', module, '\n', name, '\n');
  }

  void tuple(at::IntArrayRef numbers) {
    text += '(';
    for (const int64_t number : numbers) (*this)(number);
    text += 't';
  }

  std::unordered_map<std::string, size_t> keys_;
};

}  // namespace

/// A safetensors header's length could begin as a zip or a pickle does, but its ninth byte is '{'.
bool looks_like_torchs(const Path& path) {
  const File file(path, File::Mode::read);
  const std::string start = file.read(0, std::min<int64_t>(file.size(), 9));
  return (start.starts_with("PK") || start.starts_with('\x80')) && !start.ends_with('{');
}

State read_torch_file(const Path& path, std::string_view only) {
  const File file(path, File::Mode::read);
  return reading(path, [&] { return read_archive(file, only); });
}

void write_torch_file(const Path& path, const State& state) {
  const Pickler pickler(state);
  UncachedWriter file(path);
  // torch's writer finishes in its destructor, which an exception must not cross.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
    try {
      if (!failure) file.write({static_cast<const char*>(bytes), size});
    } catch (const FileError&) {
      failure = std::current_exception();
    }
    return size;
  });
  archive.writeRecord("data.pkl", pickler.text.data(), pickler.text.size());
  for (size_t i = 0; i < pickler.storages.size(); ++i) {
    const at::Tensor& tensor = pickler.storages[i];
    archive.writeRecord(c10::str("data/", i), tensor.const_data_ptr(), tensor.nbytes());
  }
  archive.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
  file.commit();
}

}  // namespace stoker::io
