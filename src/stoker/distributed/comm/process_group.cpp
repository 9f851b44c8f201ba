#include "stoker/distributed/comm/process_group.h"

#include <ATen/ops/empty.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "stoker/core/errors.h"
#include "stoker/dispatch/modes.h"
#include "stoker/hardware/device.h"
#include "stoker/io/state_file.h"

namespace stoker::distributed {
namespace {

int64_t bytes_in(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

/// Collectives that only move data take any type this way, even one that the back end lacks.
at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

}  // namespace

ProcessGroup::ProcessGroup(std::shared_ptr<const Session> session, const std::string& name,
                           const std::vector<int64_t>& members, c10::Device device)
    : session_(std::move(session)),
      rank_(std::ranges::find(members, session_->rank()) - members.begin()),
      size_(std::ssize(members)),
      device_(device) {
  if (size_ > 1) backend_ = session_->connect(name, members, device);
}

/// NCCL's shutdown is a collective, which a rank that has raised would wait in while the others
/// wait for it elsewhere. So each lets its own work end, and then aborts, as torch does
/// for a group that was never destroyed.
ProcessGroup::~ProcessGroup() {
  if (!backend_ || !backend_->getBackendName().starts_with("nccl")) return;
  try {
    if (!session_->has_failed()) synchronize(device_);
    backend_->abort();
  } catch (const std::exception& error) {
    TORCH_WARN("NCCL did not shut down: ", message_of(error));
  }
}

ProcessGroup::Pending ProcessGroup::start(const char* doing, int64_t bytes, at::Tensor result,
                                          const auto& launch) {
  // The back end's threads take on the caller's state, and must not come back into Stoker.
  const dispatch::UntracedGuard untraced;
  bytes_sent_ += bytes;
  // Copies of the Pending share one reference to the work.
  const auto work = std::make_shared<const c10::intrusive_ptr<c10d::Work>>(
      backend_ ? launch(*backend_) : nullptr);
  const bool is_gloo = backend_ && backend_->getBackendName() == "gloo";
  return [=, session = session_, result = std::move(result)] {
    try {
      if (*work) (*work)->wait();
    } catch (const std::exception& error) {
      session->fail(doing, message_of(error));
    }
    // Gloo's thread reports the end before it lets go of the buffers. If it were then kept from
    // running, they would add to the peak of memory.
    while (is_gloo && work->use_count() > 1) std::this_thread::yield();
    return result;
  };
}

ProcessGroup::Pending ProcessGroup::all_reduce(const at::Tensor& tensor, const char* doing) {
  std::vector<at::Tensor> tensors{tensor};
  return start(doing, 2 * bytes_in(tensor) * (size_ - 1) / size_, tensor,
               [&](c10d::Backend& backend) { return backend.allreduce(tensors); });
}

void ProcessGroup::broadcast(const at::Tensor& tensor, int64_t from, const char* doing) {
  if (tensor.numel() == 0) return;
  std::vector<at::Tensor> tensors{as_bytes(tensor)};
  c10d::BroadcastOptions options;
  options.rootRank = from;
  start(doing, rank_ == from ? bytes_in(tensor) * (size_ - 1) : 0, tensor,
        [&](c10d::Backend& backend) { return backend.broadcast(tensors, options); })();
}

ProcessGroup::Pending ProcessGroup::all_gather(const at::Tensor& tensor, const char* doing) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), size_);
  if (size_ == 1 || tensor.numel() == 0) return [all = tensor.expand(sizes)] { return all; };
  const at::Tensor all = at::empty(sizes, tensor.options());
  return start(doing, bytes_in(tensor) * (size_ - 1), all, [&](c10d::Backend& backend) {
    at::Tensor output = as_bytes(all);
    at::Tensor input = as_bytes(tensor);
    return backend._allgather_base(output, input);
  });
}

/// Gloo's own reduce-scatter is an all-reduce, which sends twice as much.
ProcessGroup::Pending ProcessGroup::reduce_scatter(const at::Tensor& rows, const char* doing) {
  if (backend_ && backend_->getBackendName() != "gloo") {
    at::Tensor sum = at::empty(rows.sizes().slice(1), rows.options());
    return start(doing, bytes_in(sum) * (size_ - 1), sum, [&](c10d::Backend& backend) {
      at::Tensor input = rows;
      return backend._reduce_scatter_base(sum, input);
    });
  }
  const std::vector<int64_t> one_each(size_, 1);
  return [parts = all_to_all(rows, one_each, one_each, doing)] {
    const at::Tensor all = parts();
    at::Tensor sum = all.size(0) == 1 ? all[0] : all[0].add(all[1]);
    for (int64_t rank = 2; rank < all.size(0); ++rank) sum.add_(all[rank]);
    return sum;
  };
}

ProcessGroup::Pending ProcessGroup::all_to_all(const at::Tensor& rows, std::vector<int64_t> sent,
                                               std::vector<int64_t> received, const char* doing) {
  if (size_ == 1) return [rows] { return rows; };
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes.front() = c10::sum_integers(received);
  const at::Tensor result = at::empty(sizes, rows.options());
  const int64_t row_bytes = c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  for (std::vector<int64_t>* counts : {&sent, &received}) {
    for (int64_t& count : *counts) count *= row_bytes;
  }
  return start(doing, bytes_in(rows) - sent[rank_], result, [&](c10d::Backend& backend) {
    at::Tensor output = as_bytes(result);
    at::Tensor input = as_bytes(rows);
    return backend.alltoall_base(output, input, received, sent);
  });
}

std::vector<std::string> ProcessGroup::all_gather_object(std::string_view mine, const char* doing) {
  const at::Tensor lengths =
      all_gather(at::full({1}, std::ssize(mine), at::kLong), doing)().contiguous();
  const std::span each(lengths.const_data_ptr<int64_t>(), size_);
  const at::Tensor padded = at::zeros({std::ranges::max(each)}, at::kByte);
  mine.copy(static_cast<char*>(padded.mutable_data_ptr()), mine.size());
  const at::Tensor all = all_gather(padded, doing)();
  std::vector<std::string> messages(size_);
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (each[rank] == 0) continue;
    messages[rank].assign(static_cast<const char*>(all[rank].const_data_ptr()), each[rank]);
  }
  return messages;
}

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
