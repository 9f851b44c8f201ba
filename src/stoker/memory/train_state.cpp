#include "stoker/memory/train_state.h"

#include "stoker/dispatch/graph.h"
#include "stoker/memory/forward_snapshot.h"
#include "stoker/memory/offload/weights.h"
#include "stoker/optim/averages.h"
#include "stoker/runtime/cuda.h"

namespace stoker::memory {
namespace {

/// Its state, without scalars such as step counts.
std::vector<at::Tensor> tensors_of(const Optimizer& optimizer) {
  std::vector<at::Tensor> found = optim::state_tensors(optimizer);
  std::erase_if(found, [](const at::Tensor& tensor) { return tensor.dim() == 0; });
  return found;
}

std::vector<at::Tensor> weights_of(const TrainState& train_state) {
  std::vector<at::Tensor> weights = train_state.optimizer->parameters();
  std::ranges::copy(weights_and_buffers(*train_state.model), std::back_inserter(weights));
  return weights;
}

}  // namespace

int64_t trainable_bytes(std::span<const at::Tensor> parameters) {
  int64_t bytes = 0;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad()) bytes += parameter.numel() * parameter.element_size();
  }
  return bytes;
}

int64_t resident_bytes(std::vector<at::Tensor> tensors, at::Device device) {
  std::erase_if(tensors, [&](const at::Tensor& tensor) { return !is_resident(tensor, device); });
  return total_bytes(tensors);
}

/// An optimizer lists only the weights that have a gradient, so each stands in as its own.
std::optional<std::vector<optim::ParamState>> TrainState::param_states() const {
  const std::vector<at::Tensor> parameters = optimizer->parameters();
  const dispatch::GradientsAside aside(parameters);
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad()) parameter.mutable_grad() = parameter.variable_data();
  }
  auto offered = optimizer->param_states();
  auto* found = std::get_if<std::vector<optim::ParamState>>(&offered);
  return found ? std::optional(std::move(*found)) : std::nullopt;
}

std::vector<at::Tensor> TrainState::state_tensors() const {
  std::vector<at::Tensor> found = tensors_of(*optimizer);
  // On a GPU, averages follow their weights by themselves.
  if (ema && device.is_cpu()) {
    for (const auto& named : ema->averages().tensors()) found.push_back(named.second);
  }
  return found;
}

int64_t TrainState::resident_bytes() const {
  std::vector<at::Tensor> held = weights_of(*this);
  for (const auto& more : {gradients_of(optimizer->parameters()), tensors_of(*optimizer)}) {
    held.insert(held.end(), more.begin(), more.end());
  }
  for (const auto& named : ema ? ema->averages().tensors() : NamedTensors()) {
    held.push_back(named.second);
  }
  return memory::resident_bytes(std::move(held), device);
}

StaticMemory TrainState::static_memory() const {
  std::vector<at::Tensor> weights = weights_of(*this);
  std::vector<at::Tensor> trained = optimizer->parameters();
  const bool has_exclusive = std::erase_if(weights, is_exclusively_offloaded) > 0;
  std::erase_if(trained, is_exclusively_offloaded);
  const std::vector<at::Tensor> movable = offloadable_weights(*model, device);
  StaticMemory held{.weights = total_bytes(weights) + ForwardSnapshot::bytes_for(*model),
                    .movable_weights = total_bytes(movable),
                    .gradients = trainable_bytes(trained)};
  int64_t largest_trained = 0;
  for (const at::Tensor& weight : movable) {
    held.largest_weight = std::max(held.largest_weight, size_of(weight.storage()));
    if (weight.requires_grad()) largest_trained = std::max(largest_trained, weight.numel());
  }

  const auto add_state = [&](int64_t bytes, const at::Tensor& like) {
    held.state += bytes;
    if (can_offload(like, device)) held.movable_state += bytes;
  };
  const std::optional<std::vector<optim::ParamState>> states = param_states();
  if (states) {
    for (const optim::ParamState& state : *states) {
      if (!is_exclusively_offloaded(state.parameter))
        add_state(state.state_bytes(), state.parameter);
    }
  } else if (const std::vector<at::Tensor> state = tensors_of(*optimizer); !state.empty()) {
    for (const at::Tensor& tensor : state) {
      if (!has_exclusive || is_resident(tensor, device))
        add_state(total_bytes({&tensor, 1}), tensor);
    }
  } else {
    held.is_state_guessed = true;
    for (const at::Tensor& weight : trained) add_state(2 * trainable_bytes({&weight, 1}), weight);
  }
  for (const auto& [name, average] : ema ? ema->averages().tensors() : NamedTensors()) {
    if (device.is_cpu() || !ema->averages().has_own_device() || average.device() == device) {
      add_state(total_bytes({&average, 1}), average);
    }
  }

  // Anything but the fused pass makes a few copies of a weight, and on a GPU one of all of them.
  constexpr int64_t kCopies = 4;
  if (!states || !fuses_update || (!device.is_cpu() && runtime::why_no_cuda_kernels(device)) ||
      !std::ranges::all_of(*states, &optim::ParamState::is_elementwise)) {
    held.update_scratch = std::max(kCopies * largest_trained * int64_t{sizeof(float)},
                                   device.is_cpu() ? 0 : held.gradients);
  }
  return held;
}

}  // namespace stoker::memory
