#include "stoker/distributed/streams.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "stoker/core/random.h"
#include "stoker/distributed/messages.h"
#include "stoker/distributed/saved.h"

namespace stoker::distributed {

Streams::Streams(Crew& crew, Grid& grid, at::Device device, std::shared_ptr<Host> host)
    : crew_(crew),
      grid_(grid),
      device_(device),
      host_(std::move(host)),
      generators_(global_generators(device, host_)) {}

void Streams::part() {
  if (std::exchange(are_apart_, true)) return;
  if (const int64_t stream = grid_.index(gradient_axes()); stream > 0) {
    const at::Generator copy = at::detail::getDefaultCPUGenerator().clone();
    const uint64_t seed =
        derive_seed(at::empty({}, at::kLong).random_(copy).item<int64_t>(), stream);
    for (const at::Device owner : {at::Device(at::kCPU), device_}) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      generator.set_current_seed(seed);
    }
    host_->reseed(seed);
  }
  if (grid_.size(Axis::tp) > 1) share_within_tp();
}

void Streams::share_within_tp() {
  constexpr const char* kDoing = "sharing random state";
  Group& group = grid_.along(Axis::tp);
  const std::string mine = to_message(generators_.save());
  const at::Tensor length = at::full({1}, std::ssize(mine), at::kLong).to(device_);
  group.broadcast(length, 0, kDoing);
  at::Tensor bytes = at::empty({length.item<int64_t>()}, at::kByte);
  mine.copy(static_cast<char*>(bytes.mutable_data_ptr()), bytes.nbytes());
  group.broadcast(bytes = bytes.to(device_), 0, kDoing);
  bytes = bytes.cpu();
  generators_.load(
      from_message({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}));
}

void Streams::check_sharing(std::optional<int64_t> batches, bool is_asked_for) {
  const int64_t ranks = grid_.mesh().size(data_axes());
  TORCH_CHECK_VALUE(grid_.size(Axis::ep) == 1 || batches.value_or(0) % ranks == 0,
                    "under 'ep' every rank needs a batch at every step, but a loader's ",
                    batches.value_or(0), " batches do not divide among ", ranks,
                    " ranks; change the batch size, or leave some samples out");
  if (!batches && !is_asked_for && ranks > 1 && grid_.rank() == 0 &&
      !std::exchange(has_warned_, true)) {
    TORCH_WARN(
        "Stoker takes the loader's stream to be the same on every rank, and gives each one "
        "batch in ",
        ranks,
        ". If so, set shard_data=True. If the stream is already each "
        "rank's own, set shard_data=False, or samples are lost.");
  }
}

std::optional<Tree> Streams::next(data::Cursor& cursor, std::optional<bool> shards) {
  if (cursor.is_started()) return cursor.next();
  part();
  Batches& batches = *cursor.batches();
  const State own = generators_.save();
  const std::vector<State> all = crew_.exchange(
      "the start of a pass over a loader",
      State::Dict{{"global", own}, {"own", batches.generators()}, {"data", batches.fingerprint()}});
  const bool is_shared = shards.value_or(std::ranges::all_of(
      all, [&](const State& other) { return other["data"].text() == all[0]["data"].text(); }));
  const Mesh& mesh = grid_.mesh();
  if (is_shared) check_sharing(batches.size(), /*is_asked_for=*/shards.has_value());
  cursor.share_out(is_shared ? grid_.index(data_axes()) : 0,
                   is_shared ? mesh.size(data_axes()) : 1);
  const int64_t leader = is_shared ? 0 : mesh.peers(axes_but(data_axes()), grid_.rank()).front();
  if (cursor.position().batch > 0 || leader == grid_.rank()) return cursor.next();

  std::optional<Tree> batch;
  const auto start_as_leader = [&] {
    generators_.load(all[leader]["global"]);
    batches.set_generators(all[leader]["own"]);
    batch = cursor.next();
  };
  const bool draws_alike = mesh.index(gradient_axes(), leader) == grid_.index(gradient_axes());
  draws_alike ? start_as_leader() : without_trace(generators_, start_as_leader);
  return batch;
}

Stateful Streams::saved(const Stateful& generators) {
  const Stateful own{[this, save = generators.save] {
                       State state = save();
                       state.set("are_apart", are_apart_);
                       return state;
                     },
                     [this, load = generators.load](const State& state) {
                       load(state);
                       are_apart_ = state.find("are_apart") && state["are_apart"].flag();
                     }};
  return of_each_rank(
      own, grid_.mesh(), grid_.rank(),
      [this](const State& mine) { return crew_.exchange("saving or loading", mine); },
      [this] { are_apart_ = false; });
}

}  // namespace stoker::distributed
