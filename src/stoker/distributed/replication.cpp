#include "stoker/distributed/replication.h"

#include <c10/core/GradMode.h>

#include <sstream>
#include <unordered_set>

#include "stoker/memory/tensor_metadata.h"
#include "stoker/optim/averages.h"
#include "stoker/optim/saved.h"

namespace stoker::distributed {
namespace {

NamedTensors weights_and_buffers(const Model& model) {
  NamedTensors all = model.parameters();
  for (auto& named : model.buffers()) all.push_back(std::move(named));
  return all;
}

std::string description_of(const memory::TrainState& state, const Mesh& mesh) {
  std::ostringstream text;
  text << "the mesh " << mesh.text() << "\nthe optimizer " << state.optimizer->name() << '\n'
       << (state.ema ? "an EMA\n" : "no EMA\n");
  for (const auto& [name, tensor] : weights_and_buffers(*state.model)) {
    text << '\'' << name << "' of shape " << tensor.sizes() << " in " << tensor.scalar_type()
         << (tensor.requires_grad() ? ", trainable\n" : "\n");
  }
  for (const std::string& name : optim::parameter_names(*state.optimizer, *state.model)) {
    text << '\'' << name << "' in its optimizer\n";
  }
  return text.str();
}

void check_can_split(const memory::TrainState& state, const Placement& placement) {
  if (placement.splits().empty()) return;
  const std::string name = state.optimizer->name();
  TORCH_CHECK_VALUE(!state.optimizer->state_dict().find("opaque"), "the state of ", name,
                    " cannot be saved in shards; use AdamW, SGD or RMSprop, or a mesh that has "
                    "only 'dp'");
  for (const optim::ParamState& slot :
       state.param_states().value_or(std::vector<optim::ParamState>())) {
    TORCH_CHECK_VALUE(
        !placement.find(slot.parameter) || (slot.is_elementwise() && !slot.packs_state()), name,
        slot.packs_state() ? " keeps 8-bit state in blocks" : " needs each whole matrix",
        ", so it cannot step weights that are split over ranks; use another optimizer, or a mesh "
        "that has only 'dp'");
  }
}

}  // namespace

Placement agree_on_placement(Coordinator& coordinator, const memory::TrainState& state,
                             const Mesh& mesh, const std::vector<PartitionRule>& rules,
                             const std::string& settings) {
  coordinator.check_alike(settings + description_of(state, mesh));
  Placement placement(*state.model, mesh, rules, coordinator.rank());
  check_can_split(state, placement);
  return placement;
}

void broadcast_weights(ProcessGroup& everyone, const memory::TrainState& state) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> tensors = state.optimizer->parameters();
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const NamedTensors& more : {weights_and_buffers(*state.model),
                                   state.ema ? state.ema->averages().tensors() : NamedTensors()}) {
    for (const auto& named : more) tensors.push_back(named.second);
  }
  for (const at::Tensor& tensor : tensors) {
    if (!memory::is_ordinary(tensor) || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const at::Tensor dense = tensor.variable_data().cpu().contiguous();
    everyone.broadcast(dense, 0, "sharing rank 0's weights");
    if (!dense.is_alias_of(tensor) && !dense.equal(tensor.cpu())) tensor.copy_(dense);
  }
}

void shard_state(Placement& placement, const memory::TrainState& state) {
  if (placement.splits().empty()) return;
  const State saved = optim::saved(state.optimizer, state.model).save();
  for (const auto& [name, own] : saved["state"].dict()) {
    for (const auto& named : own.named_tensors()) placement.split_alike({{name, named.second}});
  }
  if (state.ema) placement.split_alike(state.ema->averages().tensors());
  placement.split_weights();
}

}  // namespace stoker::distributed
