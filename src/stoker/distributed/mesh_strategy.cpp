#include "stoker/distributed/mesh_strategy.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "stoker/core/span.h"
#include "stoker/data.h"
#include "stoker/data/digest.h"
#include "stoker/distributed/sharded_state.h"
#include "stoker/distributed/tensor_parallel.h"
#include "stoker/optim/norm.h"

namespace stoker::distributed {
namespace {

using Kind = Coordinator::Kind;

template <size_t Count>
struct FromEachRank {
  std::vector<std::array<double, Count>> numbers;
  at::Tensor kinds;  ///< A row of bytes for each rank.
};

/// Each rank's numbers and any kinds of gradient, by one all-gather.
template <size_t Count>
FromEachRank<Count> all_gather_numbers(ProcessGroup& group, std::array<double, Count> numbers,
                                       std::span<const GradientKind> kinds, const char* doing) {
  constexpr auto kNumberBytes = static_cast<int64_t>(sizeof numbers);
  const at::Tensor own = at::empty({kNumberBytes + std::ssize(kinds)}, at::kByte);
  auto* const bytes = static_cast<std::byte*>(own.mutable_data_ptr());
  std::ranges::copy(std::as_bytes(std::span(numbers)), bytes);
  std::ranges::copy(std::as_bytes(kinds), bytes + kNumberBytes);
  const at::Tensor all = group.all_gather(own, doing)();
  const at::Tensor leading = all.slice(1, 0, kNumberBytes).contiguous();
  const auto* rows = static_cast<const std::array<double, Count>*>(leading.const_data_ptr());
  return {{rows, rows + group.size()}, all.slice(1, kNumberBytes)};
}

}  // namespace

MeshStrategy::MeshStrategy(memory::TrainState state, const Options& options)
    : Strategy(std::move(state)),
      coordinator_(options.timeout,
                   [this](Coordinator::Item item, double value) { serve(item, value); }),
      device_mesh_(coordinator_.session(), options.mesh, state_.device),
      placement_(
          agree_on_placement(coordinator_, state_, options.mesh, options.rules, options.settings)),
      buckets_(device_mesh_, placement_, options.is_frugal),
      rng_(coordinator_, device_mesh_, state_.device, state_.host),
      shard_data_(options.shard_data) {
  if (options.mesh.size(Axis::dp) < options.mesh.ranks()) {
    mode_.emplace(device_mesh_, placement_, [this](Coordinator::Item item) {
      coordinator_.request(item, item.kind == Kind::gather ? "gathering a block's weights"
                                                           : "summing a block's gradients");
    });
  }
  broadcast_weights(coordinator_.everyone(), state_);
  shard_state(placement_, state_);
  coordinator_.barrier("making the Accelerator");
}

/// Does this rank's share of what the ranks have agreed to do next.
void MeshStrategy::serve(Coordinator::Item item, double value) {
  switch (item.kind) {
    case Kind::choose_unit: unit_count_ = value > 0 ? value : 1; break;
    case Kind::start_all_reduce:
      if (!is_overlapping_) buckets_.start_all(state_.optimizer->parameters());
      break;
    case Kind::update: update_(); break;
    case Kind::gather_rows:
      all_rows_ = coordinator_.all_gather_now("gather_for_metrics()", std::exchange(own_rows_, {}));
      break;
    default:
      if (mode_) mode_->sharded().serve(item);
  }
}

std::shared_ptr<MeshMode::Scope> MeshStrategy::enter_forward() {
  rng_.seed_apart();
  if (!mode_) return nullptr;
  if (device_mesh_.size(Axis::ep) > 1) {
    coordinator_.barrier("a forward pass, for which under 'ep' every rank needs a batch");
  }
  mode_->sequence = MeshMode::Sequence::whole;
  return mode_->enter();
}

/// A GPU's all-reduce may block its host until all ranks have started it, so none of them may wait
/// for another host meanwhile. They agree first, and each then starts every bucket before it next
/// talks to them: during its backward pass and at the end of that, or at once if it has none. A
/// split model talks throughout its passes, in which its shards' gradients are reduced anyway.
std::unique_ptr<dispatch::GradientHooks> MeshStrategy::overlap_all_reduce(Parameters parameters) {
  if (!state_.device.is_cpu()) {
    if (mode_ || !unit_count_ || !buckets_.can_start_early()) return nullptr;
    is_overlapping_ = true;
    coordinator_.request({Kind::start_all_reduce}, "a window's last backward pass");
  }
  return buckets_.watch_backward(parameters);
}

void MeshStrategy::finish_overlapping() {
  if (is_overlapping_ && !coordinator_.session()->has_failed()) buckets_.start_rest();
  is_overlapping_ = false;
}

void MeshStrategy::backward(Work run) {
  if (!mode_) {
    run();
    return finish_overlapping();
  }
  TORCH_CHECK_VALUE(mode_->sequence != MeshMode::Sequence::sharded,
                    "shard_sequence() split the sequence, but the model did not call "
                    "scaled_dot_product_attention, so each rank saw only its own part; use that "
                    "for attention, or leave shard_sequence() out");
  const auto on_mesh = mode_->enter();
  run();
  mode_->sharded().end_backward();
  mode_->sequence = MeshMode::Sequence::whole;
}

void MeshStrategy::inspect_batch(const Tree& batch, c10::function_ref<at::Tensor()> loss_of_batch,
                                 double tolerance) {
  if (has_inspected_ || !mode_) return;
  rng_.seed_apart();
  const auto digest = static_cast<int64_t>(std::hash<std::string>()(data::digest_of(batch)));
  for (const Axis axis : {Axis::tp, Axis::sp}) {
    const at::Tensor mine = at::empty({1}, at::kLong).fill_(digest).to(state_.device);
    const at::Tensor all = device_mesh_.along(axis).all_gather(mine, "comparing batches")();
    TORCH_CHECK_VALUE(all.eq(digest).all().item<bool>(), "the ranks along '", name_of(axis),
                      "' were given different batches, but work on one together; take batches from "
                      "the Accelerator's dataloader, or by its data_rank");
  }
  if (device_mesh_.size(Axis::tp) > 1)
    pairing_ = pair_layers(*mode_, state_, loss_of_batch, tolerance);
  has_inspected_ = true;
}

std::optional<double> MeshStrategy::unit_count(double count) {
  if (!unit_count_) coordinator_.request({Kind::choose_unit}, "the first backward pass", count);
  return unit_count_.value_or(1);
}

std::optional<double> MeshStrategy::all_reduce_gradients(const Gradients& own) {
  const Span in_trace(phase::kReduce);
  enum Column : uint8_t { kCount, kIsBusy, kIsStale, kHasBuffers, kDiscards, kColumns };
  const auto number = [](auto value) { return static_cast<double>(value); };
  const NamedTensors buffers = state_.model->buffers();
  std::vector<GradientKind> own_kinds;
  for (const at::Tensor& weight : own.parameters) {
    const bool is_sent = mode_ && mode_->sharded().has_sent_gradient(placement_.find(weight));
    own_kinds.push_back(is_sent ? GradientKind::dense : kind_of_gradient(weight));
  }
  const auto gathered =
      all_gather_numbers<kColumns>(coordinator_.everyone(),
                                   {own.count, number(own.has_batches), number(buckets_.is_stale()),
                                    number(buffers.size()), number(std::exchange(discards_, 0))},
                                   own_kinds, "an update");
  const auto& windows = gathered.numbers;
  const GradientKinds kinds(device_mesh_, placement_, own.parameters, gathered.kinds);
  const auto any = [&](Column column, double other_than = 0) {
    return std::ranges::any_of(windows, [&](const auto& row) { return row[column] != other_than; });
  };
  if (mode_) mode_->sharded().hand_over_gradients(kinds);
  buckets_.finish(own.parameters, kinds, any(kIsStale));
  double total = 0;
  std::optional<int64_t> first_busy;
  const std::vector<int64_t> peers = device_mesh_.mesh().peers(gradient_axes(), rank());
  for (int64_t i = 0; i < std::ssize(peers); ++i) {
    total += windows[peers[i]][kCount];
    if (!first_busy && windows[peers[i]][kIsBusy] > 0) first_busy = i;
  }
  if (any(kHasBuffers)) buffers_.broadcast(buffers, first_busy.value_or(0));
  ++coordinator_.session()->updates;
  if (any(kDiscards, windows.front()[kDiscards])) {
    TORCH_WARN("Stoker left an update out, since some ranks had discarded their shards' gradients");
    return std::nullopt;
  }
  return total > 0 ? std::optional(unit_count_.value_or(1) / total) : std::nullopt;
}

void MeshStrategy::discard_gradients() {
  finish_overlapping();
  if (mode_ && mode_->sharded().drop_gradients()) ++discards_;
}

Strategy::Norm MeshStrategy::global_norm() {
  if (!placement()) return {};
  return [this](Parameters with_gradients) {
    std::vector<at::Tensor> counted;
    for (const at::Tensor& weight : with_gradients) {
      const Split* split = placement_.find(weight);
      if (split ? split->is_first_copy : rank() == 0) counted.push_back(weight.grad());
    }
    const double own = optim::global_norm(counted);
    double sum = 0;
    for (const auto& [part] :
         all_gather_numbers<1>(coordinator_.everyone(), {own}, {}, "the gradients' norm").numbers) {
      sum += part * part;
    }
    return std::sqrt(sum);
  };
}

Tree MeshStrategy::all_gather_rows(const Tree& rows) {
  const std::vector<at::Tensor> tensors = rows.tensors();
  own_rows_ = State::List(tensors.begin(), tensors.end());
  coordinator_.request({Kind::gather_rows}, "gather_for_metrics()");
  const std::vector<State> all = std::exchange(all_rows_, {});
  const std::vector<int64_t> peers = device_mesh_.mesh().peers(data_axes(), rank());
  size_t next = 0;
  return rows.map([&](const at::Tensor& own) {
    std::vector<at::Tensor> parts;
    for (const int64_t peer : peers) {
      if (all[peer].is_none()) continue;
      TORCH_CHECK_VALUE(all[peer].list().size() == tensors.size(), "gather_for_metrics() got ",
                        tensors.size(), " tensors here, and ", all[peer].list().size(), " on rank ",
                        peer, "; give it the same structure on every rank");
      parts.push_back(all[peer].list()[next].tensor());
    }
    ++next;
    return at::cat(parts).to(own.device());
  });
}

AllGatherObject MeshStrategy::all_gather_for(const char* name) {
  return [this, name](const State& mine) { return all_gather_object(name, mine); };
}

Stateful MeshStrategy::with_shards(Stateful object) const {
  return distributed::with_shards(std::move(object), placement_);
}

void MeshStrategy::adapt_checkpoint(checkpoint::Parts& parts) {
  TORCH_CHECK(!MeshMode::current(),
              "a model that is split over ranks cannot be saved or loaded within its scope");
  for (checkpoint::Part& part : parts) {
    if (part.name == "model" || part.name == "optimizer" || part.name == "ema") {
      part.object = with_shards(part.object);
    } else if (part.name == "random") {
      part.object = rng_.saved(part.object);
    } else if (part.name == "data") {
      part.object = of_each_rank(part.object, device_mesh_.mesh(), rank(),
                                 all_gather_for("saving or loading"), [] {});
    }
  }
  const Stateful unit{[this] { return unit_count_ ? State(*unit_count_) : State(); },
                      [this](const State& state) {
                        discard_gradients();
                        discards_ = 0;
                        unit_count_ =
                            state.is_none() ? std::nullopt : std::optional(state.number());
                      }};
  parts.push_back({"unit_count", unit, checkpoint::Part::IfAbsent::ignore});
}

State MeshStrategy::full_state_dict() {
  const auto with_shards = use_shards();
  State::Dict joined = state_.model->state_dict().dict();
  std::unordered_map<const Split*, at::Tensor> done;
  for (auto& [name, entry] : joined) {
    const Split* split = placement_.find(name);
    if (!split) continue;
    at::Tensor& tensor = done[split];
    if (!tensor.defined()) {
      tensor = gather_tensor(entry.tensor(), split->spec, device_mesh_.mesh(), rank(),
                             all_gather_for("full_state_dict()"));
    }
    entry = tensor;
  }
  return State(std::move(joined)).snapshot();
}

std::optional<std::string> MeshStrategy::describe() const {
  std::string text = c10::str(device_mesh_.mesh().text(), "; this is rank ", rank());
  if (const size_t count = placement_.splits().size();
      count > 0 || device_mesh_.size(Axis::fsdp) > 1) {
    text += c10::str("; ", count, " of ", state_.model->parameters().size(), " weights are split");
  }
  if (device_mesh_.size(Axis::tp) > 1) {
    text += "; " +
            pairing_.value_or("every layer's output is gathered, until a step() has paired them");
  }
  return text;
}

}  // namespace stoker::distributed
