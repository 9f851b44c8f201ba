#include "stoker/memory/forward_snapshot.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "stoker/core/random.h"
#include "stoker/dispatch/copy_on_write.h"

namespace stoker::memory {
namespace {

thread_local ForwardSnapshot* watching_rewind = nullptr;

}  // namespace

ForwardSnapshot::ForwardSnapshot(const TrainState& subject, Pass pass)
    : host_(*subject.host), pass_(pass) {
  const Stateful generators = global_generators(subject.device, subject.host);
  on_restore([generators, then = generators.save()] { generators.load(then); });
  on_restore(subject.model->keep_attributes());
  for (const auto& [name, buffer] : subject.model->buffers_and_caches()) journal_.keep(buffer);
  for (const auto& [name, weight] : subject.model->parameters()) {
    // A head cannot do this once the journal refers to its memory too.
    if (is_ordinary(weight) && weight.dim() == 2) dispatch::make_shareable(weight);
    journal_.keep_place(weight);
  }
}

void ForwardSnapshot::watch(c10::function_ref<void()> forward) {
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(watching_rewind, this)] { watching_rewind = outer; });
  const UndoLog::Watch ops(journal_);
  forward();
}

ForwardSnapshot* ForwardSnapshot::current() { return watching_rewind; }

void ForwardSnapshot::restore() const {
  journal_.undo();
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
