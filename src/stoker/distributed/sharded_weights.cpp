#include "stoker/distributed/sharded_weights.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/modes.h"
#include "stoker/distributed/comm/collectives.h"
#include "stoker/kernels/job.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::distributed {
namespace {

using Kind = Coordinator::Kind;

/// The block in use and the one before it, since an op may read from both.
constexpr size_t kBlocksKept = 2;
constexpr size_t kReductionsUnderWay = 2;
constexpr int64_t kLargestBlock = int64_t{1} << 28;

/// "layers.3" of "layers.3.mlp.weight", and "head" of "head.weight".
std::string block_of(const std::string& name) {
  for (size_t start = 0; start < name.size(); start = name.find('.', start) + 1) {
    const size_t end = name.find('.', start);
    if (end == std::string::npos) return name.substr(0, start);
    if (name.find_first_not_of("0123456789", start) == end) return name.substr(0, end);
  }
  return name;
}

}  // namespace

ShardedWeights::ShardedWeights(DeviceMesh& device_mesh, const Placement& placement, Request request)
    : group_(device_mesh.along(Axis::fsdp)), request_(std::move(request)) {
  std::string last_name;
  int64_t numel = 0;
  for (const Split& split : placement.splits()) {
    const std::optional<int64_t> dim = split.spec.dim_of(Axis::fsdp);
    if (!dim) continue;
    PartitionSpec others = split.spec;
    others.dims[*dim].pop_back();
    const std::vector<int64_t> sizes =
        Box::of("", split.whole, others, device_mesh.mesh(), 0).sizes;
    const std::string name = c10::str(block_of(split.names.front()), split.weight.scalar_type());
    if (std::exchange(last_name, name) != name || numel >= kLargestBlock) {
      blocks_.emplace_back();
      numel = 0;
    }
    numel += c10::multiply_integers(sizes);
    blocks_.back().weights.push_back(places_[&split] = weights_.size());
    blocks_.back().has_tied |= split.names.size() > 1;
    weights_.push_back({&split, *dim, sizes,
                        c10::multiply_integers(sizes) / sizes[*dim] *
                            kernels::divide_up(sizes[*dim], group_.size()),
                        blocks_.size() - 1});
  }
}

void ShardedWeights::put_placeholders() {
  const dispatch::UntracedGuard untraced;
  for (size_t i = 0; i < weights_.size(); ++i) {
    Weight& weight = weights_[i];
    const at::Tensor& object = weight.split->weight;
    if (!weight.placeholder.defined()) {
      // Whatever reads it past the dispatcher gets NaN, and not something plausible.
      weight.placeholder = at::full({}, NAN, object.options()).expand(weight.sizes);
      placeholders_[weight.placeholder.storage().unsafeGetStorageImpl()] = i;
      anchor_ = at::empty({}, object.options()).requires_grad_();
    }
    weight.shard = object.variable_data();
    object.set_data(weight.placeholder);
  }
}

void ShardedWeights::put_shards_back() {
  for (Weight& weight : weights_) {
    weight.split->weight.set_data(std::exchange(weight.shard, {}));
    weight.whole.reset();
  }
  for (Block& block : blocks_) block.arriving = nullptr;
  recent_.clear();
  copies_.clear();
}

const Split* ShardedWeights::behind_placeholder(const at::Tensor& tensor) const {
  if (!memory::is_ordinary(tensor)) return nullptr;
  const auto found = placeholders_.find(tensor.storage().unsafeGetStorageImpl());
  return found == placeholders_.end() ? nullptr : weights_[found->second].split;
}

const ShardedWeights::Copy* ShardedWeights::copy_under(const at::Tensor& tensor) const {
  if (!memory::is_ordinary(tensor)) return nullptr;
  for (const Copy& copy : copies_) {
    if (copy.storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl()) return &copy;
  }
  return nullptr;
}

const Split* ShardedWeights::gathered_as(const at::Tensor& tensor) const {
  const Copy* copy = copy_under(tensor);
  return copy ? weights_[copy->weight].split : nullptr;
}

at::Tensor ShardedWeights::shard_of_whole(const at::Tensor& whole, const Weight& weight,
                                          int64_t rank) const {
  const auto [start, length] = shard_range(weight.sizes[weight.dim], group_.size(), rank);
  return whole.narrow(weight.dim, start, length);
}

at::Tensor ShardedWeights::shard_in_row(const at::Tensor& row, int64_t offset, const Weight& weight,
                                        int64_t rank) const {
  std::vector<int64_t> sizes = weight.sizes;
  sizes[weight.dim] = shard_range(sizes[weight.dim], group_.size(), rank).second;
  return row.narrow(0, offset, c10::multiply_integers(sizes)).view(sizes);
}

void ShardedWeights::serve(Coordinator::Item item) {
  const dispatch::UntracedGuard untraced;
  item.kind == Kind::gather ? start_all_gather(item.index) : start_reduce_scatter(item.index);
}

void ShardedWeights::start_all_gather(size_t block) {
  int64_t length = 0;
  for (const size_t i : blocks_[block].weights) length += weights_[i].padded_numel;
  const at::Tensor& first = weights_[blocks_[block].weights.front()].split->weight;
  const at::Tensor row = at::empty({aligned_numel(length, first.scalar_type())}, first.options());
  int64_t offset = 0;
  for (const size_t i : blocks_[block].weights) {
    const Weight& weight = weights_[i];
    shard_in_row(row, std::exchange(offset, offset + weight.padded_numel), weight, group_.rank())
        .copy_(weight.shard.defined() ? weight.shard : weight.split->weight);
  }
  ProcessGroup::Pending arriving = group_.all_gather(row, "gathering a block's weights");
  wanted_ == block ? void(blocks_[block].arriving = std::move(arriving)) : void(arriving());
}

void ShardedWeights::finish_all_gather(size_t block) {
  const dispatch::UntracedGuard untraced;
  const at::Tensor rows = std::exchange(blocks_[block].arriving, nullptr)();
  std::erase_if(copies_, [](const auto& copy) { return copy.storage.expired(); });
  int64_t offset = 0;
  for (const size_t i : blocks_[block].weights) {
    Weight& weight = weights_[i];
    weight.whole = at::empty(weight.sizes, rows.options());
    for (int64_t rank = 0; rank < group_.size(); ++rank) {
      shard_of_whole(weight.whole, weight, rank)
          .copy_(shard_in_row(rows[rank], offset, weight, rank));
    }
    offset += weight.padded_numel;
    copies_.push_back({weight.whole.storage().getWeakStorageImpl(), i, rows.scalar_type()});
  }
}

const at::Tensor& ShardedWeights::whole_of(size_t weight) {
  const size_t block = weights_[weight].block;
  if (!recent_.empty() && recent_.back() == block) return weights_[weight].whole;
  const auto is_absent = [&](size_t other) {
    return !blocks_[other].arriving && std::ranges::count(recent_, other) == 0;
  };
  const auto ask_for = [&](size_t other) {
    wanted_ = other;
    request_({Kind::gather, static_cast<int64_t>(other)});
    wanted_.reset();
  };
  const bool is_backward = dispatch::running_backward() >= 0;
  if (!recent_.empty()) blocks_[recent_.back()].followed_by[is_backward] = block;
  if (is_absent(block)) ask_for(block);
  std::erase(recent_, block);
  recent_.push_back(block);
  if (recent_.size() > kBlocksKept) {
    for (const size_t i : blocks_[recent_.front()].weights) weights_[i].whole.reset();
    recent_.pop_front();
  }
  if (const std::optional<size_t> next = blocks_[block].followed_by[is_backward]) {
    if (is_absent(*next)) ask_for(*next);
  }
  if (blocks_[block].arriving) finish_all_gather(block);
  return weights_[weight].whole;
}

at::Tensor ShardedWeights::gathered(const Split& split, at::ScalarType type, bool needs_gradient) {
  const size_t weight = places_.at(&split);
  at::Tensor whole = whole_of(weight).to(type).variable_data();
  if (!copy_under(whole)) copies_.push_back({whole.storage().getWeakStorageImpl(), weight, type});
  if (!needs_gradient || !c10::GradMode::is_enabled()) return whole;
  at::Tensor tracked = with_derivative(
      anchor_, [&](const at::Tensor& /*anchor*/) { return whole; },
      [this, weight](const at::Tensor& gradient) {
        take_gradient(weight, gradient);
        return at::Tensor();
      });
  dispatch::name_as_weight_copy(tracked);
  return tracked;
}

dispatch::Unpack ShardedWeights::pack(const at::Tensor& tensor) {
  const Copy* copy = copy_under(tensor);
  if (!copy) return nullptr;
  return [this, weight = copy->weight, type = copy->type,
          metadata = memory::TensorMetadata(tensor)] {
    TORCH_CHECK(weights_[weight].shard.defined(),
                "a sharded model's loss must go to the Accelerator's backward(), and not its own");
    const at::Tensor& whole = whole_of(weight);
    const dispatch::UntracedGuard untraced;
    return metadata.within(whole.to(type).storage());
  };
}

void ShardedWeights::take_gradient(size_t weight, const at::Tensor& gradient) {
  Weight& own = weights_[weight];
  TORCH_CHECK(own.shard.defined(),
              "a sharded model's loss must go to the Accelerator's backward(), and not its own");
  if (divert_gradients) return divert_gradients(*own.split, gradient);
  // A tied weight's other gradient is still to come, and one reduce-scatter does for both.
  if (!blocks_[own.block].has_tied) {
    const std::optional<size_t> before = std::exchange(open_, own.block);
    if (before && before != own.block) request_({Kind::reduce, static_cast<int64_t>(*before)});
  }
  const at::Tensor dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
  own.gradient =
      own.gradient.defined() ? own.gradient.to(own.shard.scalar_type()).add(dense) : dense;
}

void ShardedWeights::end_backward() {
  // A custom autograd function takes the placeholder itself, past the dispatcher.
  for (size_t i = 0; i < weights_.size(); ++i) {
    at::Tensor& direct = weights_[i].split->weight.mutable_grad();
    if (direct.defined() && direct.sizes() == weights_[i].sizes) {
      take_gradient(i, std::exchange(direct, {}));
    }
  }
  open_.reset();
  for (const Weight& weight : weights_) {
    if (weight.gradient.defined()) request_({Kind::reduce, static_cast<int64_t>(weight.block)});
  }
}

void ShardedWeights::start_reduce_scatter(size_t block) {
  finish_reduce_scatters(kReductionsUnderWay - 1);
  std::vector<size_t> trained = blocks_[block].weights;
  std::erase_if(trained, [&](size_t i) { return !weights_[i].split->weight.requires_grad(); });
  int64_t length = 0;
  for (const size_t i : trained) length += weights_[i].padded_numel;
  const at::Tensor& first = weights_[blocks_[block].weights.front()].split->weight;
  const at::ScalarType type = c10::promoteTypes(first.scalar_type(), at::kFloat);
  const at::Tensor rows =
      at::empty({group_.size(), aligned_numel(length, type)}, first.options().dtype(type));
  rows.slice(1, length).zero_();
  int64_t offset = 0;
  for (const size_t i : trained) {
    Weight& weight = weights_[i];
    const at::Tensor gradient = std::exchange(weight.gradient, {});
    weight.has_sent_gradient |= gradient.defined();
    for (int64_t rank = 0; rank < group_.size(); ++rank) {
      const at::Tensor shard = shard_in_row(rows[rank], offset, weight, rank);
      gradient.defined() ? shard.copy_(shard_of_whole(gradient, weight, rank)) : shard.zero_();
    }
    offset += weight.padded_numel;
  }
  reductions_.push_back({trained, group_.reduce_scatter(rows, "summing a block's gradients")});
}

void ShardedWeights::finish_reduce_scatters(size_t left) {
  while (reductions_.size() > left) {
    const Reduction done = std::move(reductions_.front());
    reductions_.pop_front();
    const at::Tensor row = done.reduced();
    int64_t offset = 0;
    for (const size_t i : done.weights) {
      Weight& weight = weights_[i];
      const at::Tensor shard = shard_in_row(
          row, std::exchange(offset, offset + weight.padded_numel), weight, group_.rank());
      weight.reduced = weight.reduced.defined() ? weight.reduced.add_(shard) : shard;
    }
  }
}

bool ShardedWeights::has_sent_gradient(const Split* split) const {
  const auto found = places_.find(split);
  return found != places_.end() && weights_[found->second].has_sent_gradient;
}

void ShardedWeights::hand_over_gradients(const GradientKinds& kinds) {
  const dispatch::UntracedGuard untraced;
  finish_reduce_scatters(0);
  for (Weight& weight : weights_) {
    const at::Tensor& object = weight.split->weight;
    const at::Tensor reduced = std::exchange(weight.reduced, {});
    weight.has_sent_gradient = false;
    if (reduced.defined() && kinds.of(object) != GradientKind::none)
      object.mutable_grad() = reduced.to(object.scalar_type());
  }
}

bool ShardedWeights::drop_gradients() {
  const bool had_reduced =
      !reductions_.empty() ||
      std::ranges::any_of(weights_, [](const Weight& weight) { return weight.reduced.defined(); });
  reductions_.clear();
  open_.reset();
  for (Weight& weight : weights_) {
    weight.gradient = weight.reduced = at::Tensor();
    weight.has_sent_gradient = false;
  }
  return had_reduced;
}

}  // namespace stoker::distributed
