#include "stoker/distributed/buffers.h"

#include <ATen/ops/cat.h>

namespace stoker::distributed {
namespace {

/// Up to this size a buffer is always sent, since kernels such as BatchNorm's write with no trace.
constexpr size_t kSmallBytes = size_t{1} << 20;

}  // namespace

bool Buffers::may_have_changed(const std::string& name, const at::Tensor& buffer) const {
  const auto seen = seen_.find(name);
  return buffer.nbytes() <= kSmallBytes || seen == seen_.end() ||
         seen->second.address != buffer.const_data_ptr() || !seen->second.version.is_current();
}

void Buffers::broadcast(const NamedTensors& buffers, int64_t from) {
  ProcessGroup& group = device_mesh_.for_gradients(gradient_axes());
  if (group.size() == 1) return;
  NamedTensors plain = buffers;
  std::erase_if(plain, [&](const auto& named) {
    return !memory::is_ordinary(named.second) || !named.second.is_non_overlapping_and_dense() ||
           named.second.device() != device_;
  });
  State::Dict own;
  for (const auto& [name, buffer] : plain) {
    own.emplace_back(name, State::Dict{{"bytes", static_cast<int64_t>(buffer.nbytes())},
                                       {"is_due", may_have_changed(name, buffer)}});
  }
  const std::vector<State> states = coordinator_.all_gather_now("sharing buffers", own);
  std::vector<std::unordered_map<std::string_view, const State*>> all(states.size());
  for (size_t rank = 0; rank < states.size(); ++rank) {
    for (const auto& [name, facts] : states[rank].dict()) all[rank][name] = &facts;
  }

  std::vector<at::Tensor> small;
  for (const auto& [name, buffer] : plain) {
    bool is_alike = true;
    bool is_due = false;
    for (auto& rank : all) {
      const State* other = rank[name];
      is_alike = is_alike && other && std::cmp_equal((*other)["bytes"].count(), buffer.nbytes());
      is_due = is_due || (other && (*other)["is_due"].flag());
    }
    if (!is_alike || !is_due) continue;
    const at::Tensor bytes = memory::bytes_spanned_by(buffer);
    if (buffer.nbytes() <= kSmallBytes) {
      small.push_back(bytes);
      continue;
    }
    group.broadcast(bytes, from, "sharing buffers");
    seen_.insert_or_assign(name, Seen{buffer.const_data_ptr(), memory::Version(buffer)});
  }
  if (small.empty()) return;
  const at::Tensor flat = at::cat(small);
  group.broadcast(flat, from, "sharing buffers");
  int64_t offset = 0;
  for (const at::Tensor& part : small) {
    part.copy_(flat.narrow(0, std::exchange(offset, offset + part.numel()), part.numel()));
  }
}

}  // namespace stoker::distributed
