#include "stoker/distributed/rank_rng.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "stoker/core/random.h"
#include "stoker/distributed/comm/process_group.h"
#include "stoker/distributed/sharded_state.h"

namespace stoker::distributed {

RankRng::RankRng(Coordinator& coordinator, DeviceMesh& device_mesh, at::Device device,
                 std::shared_ptr<Host> host)
    : coordinator_(coordinator),
      device_mesh_(device_mesh),
      device_(device),
      host_(std::move(host)),
      generators_(global_generators(device, host_)) {}

void RankRng::seed_apart() {
  if (std::exchange(are_apart_, true)) return;
  if (const int64_t stream = device_mesh_.index(gradient_axes()); stream > 0) {
    const at::Generator copy = at::detail::getDefaultCPUGenerator().clone();
    const uint64_t seed =
        derive_seed(at::empty({}, at::kLong).random_(copy).item<int64_t>(), stream);
    for (const at::Device owner : {at::Device(at::kCPU), device_}) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      generator.set_current_seed(seed);
    }
    host_->reseed(seed);
  }
  if (device_mesh_.size(Axis::tp) > 1) broadcast_within_tp();
}

void RankRng::broadcast_within_tp() {
  constexpr const char* kDoing = "sharing random state";
  ProcessGroup& group = device_mesh_.along(Axis::tp);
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

/// Every rank reads a few batches from rank 0's generators. Only if a second reading gives the same
/// does a difference between ranks mean that they have different data.
bool RankRng::reads_the_same(const data::Cursor& cursor, const State& of_first_rank) {
  Batches& batches = *cursor.batches();
  State::List readings;
  const auto read_as_first_rank = [&] {
    generators_.load(of_first_rank["global"]);
    batches.set_generators(of_first_rank["own"]);
    readings.emplace_back(cursor.probe());
  };
  while (readings.size() < 2) {
    run_and_restore(generators_,
                    [&] { run_and_restore(cursor.own_generators(), read_as_first_rank); });
  }
  batches.release_workers();
  bool is_same = true;
  for (const State& theirs : coordinator_.all_gather_object("comparing loaders", readings)) {
    TORCH_CHECK_VALUE(
        theirs.list()[0].text() == theirs.list()[1].text(), "the loader (", batches.signature(),
        ") gives other batches each time that it is read from the same seed, so Stoker cannot tell "
        "whether every rank has the same data. If so, set shard_data=True, and they take its "
        "batches in turn. If it is already each rank's own, set shard_data=False");
    is_same = is_same && theirs.list()[0].text() == readings[0].text();
  }
  return is_same;
}

bool RankRng::should_shard(const data::Cursor& cursor, const std::vector<State>& all,
                           std::optional<bool> shards) {
  if (shards == false) return false;
  const bool look_alike = std::ranges::all_of(
      all, [&](const State& other) { return other["data"].text() == all[0]["data"].text(); });
  if (device_mesh_.mesh().size(data_axes()) == 1) return shards.value_or(look_alike);
  TORCH_CHECK_VALUE(look_alike || !shards,
                    "shard_data=True, but the ranks have different loaders, so sharing them out "
                    "would lose samples; leave it at 'auto', or give every rank the whole loader");
  if (shards || !look_alike) return look_alike;
  std::optional<bool>& is_same = cursor.batches()->is_same_on_all_ranks;
  const bool is_known =
      std::ranges::all_of(all, [](const State& other) { return other["is_compared"].flag(); });
  if (!is_known || !is_same) is_same = reads_the_same(cursor, all[0]);
  return *is_same;
}

std::optional<Tree> RankRng::next(data::Cursor& cursor, std::optional<bool> shards,
                                  c10::function_ref<std::optional<Tree>()> read) {
  if (cursor.is_started()) return read();
  seed_apart();
  Batches& batches = *cursor.batches();
  const std::vector<State> all = coordinator_.all_gather_object(
      "the start of a pass over a loader",
      State::Dict{{"global", generators_.save()},
                  {"own", batches.generators()},
                  {"data", batches.fingerprint()},
                  {"is_compared", batches.is_same_on_all_ranks.has_value()}});
  const bool is_sharded = should_shard(cursor, all, shards);
  const Mesh& mesh = device_mesh_.mesh();
  const int64_t ranks = is_sharded ? mesh.size(data_axes()) : 1;
  TORCH_CHECK_VALUE(device_mesh_.size(Axis::ep) == 1 || batches.size().value_or(0) % ranks == 0,
                    "under 'ep' every rank needs a batch at every step, but a loader's ",
                    batches.size().value_or(0), " batches do not divide among ", ranks,
                    " ranks; change the batch size, or leave some samples out");
  cursor.set_shard(is_sharded ? device_mesh_.index(data_axes()) : 0, ranks,
                   /*is_read_alike=*/ranks > 1 || device_mesh_.size(Axis::sp) > 1);
  const int64_t leader =
      is_sharded ? 0 : mesh.peers(axes_but(data_axes()), device_mesh_.rank()).front();
  if (cursor.position().batch > 0 || leader == device_mesh_.rank()) return read();

  std::optional<Tree> batch;
  const auto start_as_leader = [&] {
    generators_.load(all[leader]["global"]);
    batches.set_generators(all[leader]["own"]);
    batch = read();
  };
  const bool draws_alike =
      mesh.index(gradient_axes(), leader) == device_mesh_.index(gradient_axes());
  draws_alike ? start_as_leader() : run_and_restore(generators_, start_as_leader);
  return batch;
}

Stateful RankRng::saved(const Stateful& generators) {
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
      own, device_mesh_.mesh(), device_mesh_.rank(),
      [this](const State& mine) {
        return coordinator_.all_gather_object("saving or loading", mine);
      },
      [this] { are_apart_ = false; });
}

}  // namespace stoker::distributed
