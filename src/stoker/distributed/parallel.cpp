#include "stoker/distributed/parallel.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "stoker/core/span.h"
#include "stoker/data/batches.h"
#include "stoker/distributed/pairing.h"
#include "stoker/optim/norm.h"

namespace stoker::distributed {
namespace {

using Kind = Negotiator::Kind;

/// Each rank's numbers, a row for each.
template <size_t Count>
std::vector<std::array<double, Count>> all_of(ProcessGroup& group, std::array<double, Count> mine,
                                              const char* doing) {
  const at::Tensor own = at::empty({Count}, at::kDouble);
  std::ranges::copy(mine, own.mutable_data_ptr<double>());
  const at::Tensor all = group.all_gather(own, doing)();
  const auto* rows = static_cast<const std::array<double, Count>*>(all.const_data_ptr());
  return {rows, rows + group.size()};
}

}  // namespace

void Parallel::serve(Negotiator::Item item, double value) {
  switch (item.kind) {
    case Kind::choose_unit: unit_ = value > 0 ? value : 1; break;
    case Kind::update: on_update(); break;
    case Kind::gather_rows:
      all_rows_ = coordinator_.all_gather_now("gather_for_metrics()", std::exchange(own_rows_, {}));
      break;
    default:
      if (mode_) mode_->sharded().serve(item);
  }
}

std::shared_ptr<void> Parallel::enter_forward() {
  rng_.seed_apart();
  if (!mode_) return nullptr;
  if (device_mesh_.size(Axis::ep) > 1) {
    coordinator_.barrier("a forward pass, for which under 'ep' every rank needs a batch");
  }
  mode_->sequence = MeshMode::Sequence::whole;
  return mode_->enter();
}

void Parallel::backward(c10::function_ref<void()> run) {
  if (!mode_) return run();
  TORCH_CHECK_VALUE(mode_->sequence != MeshMode::Sequence::sharded,
                    "shard_sequence() split the sequence, but the model did not call "
                    "scaled_dot_product_attention, so each rank saw only its own part; use that "
                    "for attention, or leave shard_sequence() out");
  const std::shared_ptr<void> pass = mode_->enter();
  run();
  mode_->sharded().end_backward();
  mode_->sequence = MeshMode::Sequence::whole;
}

void Parallel::check_first(const Tree& batch, c10::function_ref<at::Tensor()> loss_of_batch,
                           double tolerance) {
  if (has_checked_ || !mode_) return;
  rng_.seed_apart();
  const auto digest = static_cast<int64_t>(std::hash<std::string>()(data::digest_of(batch)));
  for (const Axis axis : {Axis::tp, Axis::sp}) {
    const at::Tensor mine = at::empty({1}, at::kLong).fill_(digest).to(subject_.device);
    const at::Tensor all = device_mesh_.along(axis).all_gather(mine, "comparing batches")();
    TORCH_CHECK_VALUE(all.eq(digest).all().item<bool>(), "the ranks along '", name_of(axis),
                      "' were given different batches, but work on one together; take batches from "
                      "the Accelerator's dataloader, or by its data_rank");
  }
  if (device_mesh_.size(Axis::tp) > 1)
    pairing_ = pair_layers(*mode_, subject_, loss_of_batch, tolerance);
  has_checked_ = true;
}

double Parallel::unit(double count) {
  if (!unit_) coordinator_.request({Kind::choose_unit}, "the first backward pass", count);
  return unit_.value_or(1);
}

void Parallel::load_state_dict(const State& state) {
  drop_window();
  drops_ = 0;
  unit_ = state.is_none() ? std::nullopt : std::optional(state.number());
}

double Parallel::sum_window(std::span<const at::Tensor> parameters, double count,
                            bool has_batches) {
  const Span in_trace(phase::kReduce);
  enum Column : uint8_t { kCount, kIsBusy, kIsStale, kHasBuffers, kDrops, kColumns };
  const auto number = [](auto value) { return static_cast<double>(value); };
  const NamedTensors buffers = subject_.model->buffers();
  const auto windows = all_of<kColumns>(coordinator_.everyone(),
                                        {count, number(has_batches), number(buckets_.is_stale()),
                                         number(buffers.size()), number(std::exchange(drops_, 0))},
                                        "an update");
  const auto any = [&](Column column, double other_than = 0) {
    return std::ranges::any_of(windows, [&](const auto& row) { return row[column] != other_than; });
  };
  if (mode_) mode_->sharded().hand_over_gradients();
  buckets_.finish(parameters, any(kIsStale));
  double total = 0;
  std::optional<int64_t> first_busy;
  const std::vector<int64_t> peers =
      device_mesh_.mesh().peers(gradient_axes(), device_mesh_.rank());
  for (int64_t i = 0; i < std::ssize(peers); ++i) {
    total += windows[peers[i]][kCount];
    if (!first_busy && windows[peers[i]][kIsBusy] > 0) first_busy = i;
  }
  if (any(kHasBuffers)) buffers_.broadcast(buffers, first_busy.value_or(0));
  ++coordinator_.session()->updates;
  if (any(kDrops, windows.front()[kDrops])) {
    TORCH_WARN("Stoker left an update out, since some ranks had discarded their shards' gradients");
    return 0;
  }
  return total > 0 ? unit_.value_or(1) / total : 0;
}

void Parallel::drop_window() {
  if (mode_ && mode_->sharded().drop_gradients()) ++drops_;
}

double Parallel::norm(std::span<const at::Tensor> with_gradients) {
  std::vector<at::Tensor> counted;
  for (const at::Tensor& weight : with_gradients) {
    const Split* split = placement_.find(weight);
    if (split ? split->is_first_copy : device_mesh_.rank() == 0) counted.push_back(weight.grad());
  }
  const double own = optim::global_norm(counted);
  double sum = 0;
  for (const auto& [part] : all_of<1>(coordinator_.everyone(), {own}, "the gradients' norm")) {
    sum += part * part;
  }
  return std::sqrt(sum);
}

Tree Parallel::gather_rows(const Tree& tree) {
  const std::vector<at::Tensor> tensors = tree.tensors();
  own_rows_ = State::List(tensors.begin(), tensors.end());
  coordinator_.request({Kind::gather_rows}, "gather_for_metrics()");
  const std::vector<State> all = std::exchange(all_rows_, {});
  const std::vector<int64_t> peers = device_mesh_.mesh().peers(data_axes(), device_mesh_.rank());
  size_t next = 0;
  return tree.map([&](const at::Tensor& own) {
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

State Parallel::whole(const State& weights) {
  const AllGatherObject all_gather_object = [&](const State& mine) {
    return coordinator_.all_gather_object("full_state_dict()", mine);
  };
  State::Dict joined = weights.dict();
  std::unordered_map<const Split*, at::Tensor> done;
  for (auto& [name, entry] : joined) {
    const Split* split = placement_.find(name);
    if (!split) continue;
    at::Tensor& tensor = done[split];
    if (!tensor.defined()) {
      tensor = gather_tensor(entry.tensor(), split->spec, device_mesh_.mesh(), device_mesh_.rank(),
                             all_gather_object);
    }
    entry = tensor;
  }
  return State(std::move(joined)).snapshot();
}

std::string Parallel::describe() const {
  std::string text = c10::str(device_mesh_.mesh().text(), "; this is rank ", device_mesh_.rank());
  if (const size_t count = placement_.splits().size();
      count > 0 || device_mesh_.size(Axis::fsdp) > 1) {
    text +=
        c10::str("; ", count, " of ", subject_.model->parameters().size(), " weights are split");
  }
  if (device_mesh_.size(Axis::tp) > 1) {
    text += "; " +
            pairing_.value_or("every layer's output is gathered, until a step() has paired them");
  }
  return text;
}

}  // namespace stoker::distributed
