#include "stoker/distributed/sharded_state.h"

#include <c10/core/GradMode.h>

#include <sstream>
#include <unordered_set>

#include "stoker/allocator/spill.h"
#include "stoker/checkpoint/shards.h"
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

using Change = c10::function_ref<State(const State& leaf, const Split& split)>;

/// Changes the tensors and shards that lie under a split weight's name.
State changed(const State& state, const Placement& placement, const Split* split, Change change) {
  if (split && (state.as<at::Tensor>() || checkpoint::Shard::in(state)))
    return change(state, *split);
  if (const auto* list = state.as<State::List>()) {
    State::List entries;
    for (const State& entry : *list) entries.push_back(changed(entry, placement, split, change));
    return entries;
  }
  const auto* dict = state.as<State::Dict>();
  if (!dict) return state;
  State::Dict entries;
  for (const auto& [key, entry] : *dict) {
    entries.emplace_back(key,
                         changed(entry, placement, split ? split : placement.find(key), change));
  }
  return entries;
}

State with_place(const State& leaf, const Split& split) {
  const at::Tensor& tensor = leaf.tensor();
  if (tensor.numel() == 1 && tensor.sizes() != split.box.sizes) return leaf;
  TORCH_CHECK_VALUE(tensor.sizes() == split.box.sizes, "a state of '", split.names.front(),
                    "' has shape ", tensor.sizes(),
                    ", which is not its shard's, so it cannot be "
                    "saved; use an optimizer that works element by element");
  return checkpoint::Shard{tensor, split.box.offsets, split.whole, split.is_first_copy}.state();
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

Stateful with_shards(Stateful object, const Placement& placement) {
  if (placement.splits().empty()) return object;
  return {
      [=, &placement] { return changed(object.save(), placement, nullptr, with_place); },
      [=, &placement](const State& state) {
        const allocator::SpillGuard in_memory(nullptr);  // The whole tensors may be on the disk.
        const allocator::UnmapGuard as_they_are_read;
        object.load(changed(state, placement, nullptr, [](const State& leaf, const Split& split) {
          if (const std::optional<checkpoint::Shard> shard = checkpoint::Shard::in(leaf)) {
            TORCH_CHECK_VALUE(shard->offsets == split.box.offsets && shard->whole == split.whole,
                              "it has another rank's shard of '", split.names.front(),
                              "'; use save() and load() to change the mesh");
            return State(shard->values);
          }
          const at::Tensor& whole = leaf.tensor();
          TORCH_CHECK_VALUE(whole.numel() == 1 || whole.sizes() == split.whole, "'",
                            split.names.front(), "' has shape ", whole.sizes(),
                            ", but the whole model's has ", at::IntArrayRef(split.whole));
          return whole.numel() == 1 ? leaf : State(split.box.within(whole).clone());
        }));
      }};
}

Stateful of_each_rank(const Stateful& object, const Mesh& mesh, int64_t rank,
                      AllGatherObject all_gather_object, std::function<void()> on_other_mesh) {
  return {[=, all_gather_object = std::move(all_gather_object), text = mesh.text()] {
            const std::vector<State> all = all_gather_object(object.save());
            State state = all.front();
            state.set("mesh", text);
            state.set("ranks", all);
            return state;
          },
          [=, on_other_mesh = std::move(on_other_mesh), text = mesh.text()](const State& state) {
            const State* saved_on = state.find("mesh");
            if (saved_on && saved_on->text() == text && rank < std::ssize(state["ranks"].list())) {
              return object.load(state["ranks"].list()[rank]);
            }
            object.load(state);
            on_other_mesh();
          }};
}

}  // namespace stoker::distributed
