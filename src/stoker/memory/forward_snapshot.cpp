#include "stoker/memory/forward_snapshot.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "stoker/core/random.h"
#include "stoker/dispatch/copy_on_write.h"

namespace stoker::memory {
namespace {

thread_local ForwardSnapshot* current_snapshot = nullptr;

}  // namespace

ForwardSnapshot::ForwardSnapshot(const TrainState& train_state, Purpose purpose)
    : host_(*train_state.host), purpose_(purpose) {
  const Stateful generators = global_generators(train_state.device, train_state.host);
  on_restore([generators, then = generators.save()] { generators.load(then); });
  on_restore(train_state.model->keep_attributes());
  for (const auto& [name, buffer] : train_state.model->buffers_and_caches()) undo_log_.keep(buffer);
  for (const auto& [name, weight] : train_state.model->parameters()) {
    // A linear head cannot do this once the undo log refers to its memory too.
    if (is_ordinary(weight) && weight.dim() == 2) dispatch::make_shareable(weight);
    undo_log_.keep_view(weight);
  }
}

void ForwardSnapshot::watch(c10::function_ref<void()> forward) {
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(current_snapshot, this)] { current_snapshot = outer; });
  const UndoLog::Watch ops(undo_log_);
  forward();
}

ForwardSnapshot* ForwardSnapshot::current() { return current_snapshot; }

void ForwardSnapshot::restore() const {
  undo_log_.undo();
  host_.without_interrupts([&] {
    for (const auto& restore : std::views::reverse(restores_)) restore();
  });
}

int64_t ForwardSnapshot::bytes_for(const Model& model) {
  int64_t bytes = 0;
  for (const auto& named : model.buffers_and_caches())
    bytes += UndoLog::bytes_to_keep(named.second);
  return bytes;
}

}  // namespace stoker::memory
