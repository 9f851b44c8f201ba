#include "stoker/distributed/saved.h"

#include "stoker/allocator/spill.h"
#include "stoker/checkpoint/shards.h"

namespace stoker::distributed {
namespace {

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
