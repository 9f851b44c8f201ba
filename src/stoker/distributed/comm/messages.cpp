#include "stoker/distributed/comm/messages.h"

#include <ATen/ops/empty.h>

#include "stoker/io/state_encoding.h"

namespace stoker::distributed {

// JSON with the structure and each tensor's name, type and shape, and then their bytes.

std::string to_message(const State& state) {
  if (state.is_none()) return {};
  const io::EncodedState encoded = io::encode(state);
  Json::Array header(1, encoded.structure);
  std::string bytes;
  for (const auto& [name, tensor] : encoded.tensors) {
    const at::Tensor dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    header.emplace_back(Json::Array{name, static_cast<int64_t>(dense.scalar_type()),
                                    Json::Array(dense.sizes().begin(), dense.sizes().end())});
    if (dense.numel() > 0)
      bytes.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  return Json(std::move(header)).dump() + '\0' + bytes;
}

State from_message(std::string_view message) {
  if (message.empty()) return {};
  const size_t end = message.find('\0');
  const Json json = Json::parse(message.substr(0, end), Json::kAnyNumber);
  message.remove_prefix(end + 1);
  const Json::Array& header = *json.as<Json::Array>();
  NamedTensors tensors;
  for (size_t i = 1; i < header.size(); ++i) {
    const Json::Array& entry = *header[i].as<Json::Array>();
    std::vector<int64_t> sizes;
    for (const Json& size : *entry[2].as<Json::Array>()) sizes.push_back(*size.as<int64_t>());
    const at::Tensor tensor =
        at::empty(sizes, static_cast<at::ScalarType>(*entry[1].as<int64_t>()));
    message.remove_prefix(message.copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes()));
    tensors.emplace_back(*entry[0].as<std::string>(), tensor);
  }
  return io::decode(header.front(), tensors);
}

std::vector<State> all_gather_state(ProcessGroup& group, const State& mine, const char* doing) {
  std::vector<State> all;
  for (const std::string& message : group.all_gather_object(to_message(mine), doing)) {
    all.push_back(from_message(message));
  }
  return all;
}

}  // namespace stoker::distributed
