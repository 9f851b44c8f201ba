#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/core/tensors.h"
#include "stoker/io/bytes.h"
#include "stoker/io/torch_file.h"
#include "stoker/io/torch_types.h"

namespace stoker::io {
namespace {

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

void write_torch_file(const Path& path, const State& state) {
  const Pickler pickler(state);
  PendingFile file(path);
  // torch's writer finishes in its destructor, which an exception must not cross.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
    try {
      if (!failure) file->write({static_cast<const char*>(bytes), size});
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
