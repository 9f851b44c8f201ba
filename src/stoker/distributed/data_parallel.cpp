#include "stoker/distributed/data_parallel.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <ranges>
#include <unordered_set>

namespace stoker::distributed {
namespace {

/// Large enough to fill a link, and small enough that most all-reduces end with backward.
int64_t bucket_numel(c10::Device device) { return int64_t{device.is_cpu() ? 1 : 6} << 20; }

/// Sums in 16 bits would lose the small shares.
at::ScalarType reduce_type(const at::Tensor& weight) {
  return c10::promoteTypes(weight.scalar_type(), at::kFloat);
}

int64_t room_for(const at::Tensor& weight) {
  return aligned_numel(weight.numel(), reduce_type(weight));
}

/// A weight's place in its bucket, in the weight's own layout.
at::Tensor place_in(const at::Tensor& flat, int64_t offset, const at::Tensor& weight) {
  return weight.is_non_overlapping_and_dense()
             ? flat.as_strided(weight.sizes(), weight.strides(), offset)
             : flat.narrow(0, offset, weight.numel()).view(weight.sizes());
}

Axes replicas_of(const Split* split) {
  Axes axes = gradient_axes();
  std::erase_if(axes, [&](Axis axis) { return split && split->spec.dim_of(axis); });
  return axes;
}

/// Up to this size a buffer is always sent, since kernels such as BatchNorm's write with no trace.
constexpr size_t kSmallBytes = size_t{1} << 20;

}  // namespace

Buckets::Buckets(DeviceMesh& device_mesh, const Placement& placement, bool is_frugal)
    : device_mesh_(device_mesh), placement_(placement), is_frugal_(is_frugal) {
  device_mesh.for_gradients(gradient_axes());
  for (const Split& split : placement.splits()) device_mesh.for_gradients(replicas_of(&split));
}

/// Last weights first, as backward comes to them. Shards have their gradients only at the end.
void Buckets::lay_out(std::span<const at::Tensor> parameters) {
  buckets_.clear();
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const bool of_shards : {false, true}) {
    std::map<std::pair<Axes, at::ScalarType>, size_t> open;
    for (const at::Tensor& weight : std::views::reverse(parameters)) {
      const Split* split = placement_.find(weight);
      const Axes axes = replicas_of(split);
      if (!weight.requires_grad() || device_mesh_.mesh().size(axes) == 1 ||
          of_shards != (split && split->spec.dim_of(Axis::fsdp)) ||
          !seen.insert(weight.unsafeGetTensorImpl()).second) {
        continue;
      }
      const auto [place, is_new] = open.try_emplace({axes, reduce_type(weight)}, buckets_.size());
      if (is_new) buckets_.push_back({&device_mesh_.for_gradients(axes)});
      Bucket& bucket = buckets_[place->second];
      bucket.weights.push_back(weight);
      bucket.numel += room_for(weight);
      if (bucket.numel >= bucket_numel(bucket.group->device())) open.erase(place);
    }
  }
}

std::unique_ptr<dispatch::GradientHooks> Buckets::watch_backward(
    std::span<const at::Tensor> parameters) {
  if (!can_start_early()) return nullptr;
  lay_out(parameters);
  std::vector<at::Tensor> weights;
  std::vector<size_t> bucket_of;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    weights.insert(weights.end(), buckets_[i].weights.begin(), buckets_[i].weights.end());
    bucket_of.resize(weights.size(), i);
  }
  return std::make_unique<dispatch::GradientHooks>(
      weights, [](size_t /*weight*/) { return true; },
      [this, bucket_of](size_t weight) {
        // A weight on the CPU has its hook called by another thread than the GPU's.
        const std::scoped_lock lock(hooks_mutex_);
        ++buckets_[bucket_of[weight]].arrived;
        while (started_ < buckets_.size() &&
               buckets_[started_].arrived >= buckets_[started_].weights.size()) {
          start_next();
        }
      });
}

void Buckets::start_all(std::span<const at::Tensor> parameters) {
  if (started_ == 0) lay_out(parameters);
  start_rest();
}

void Buckets::start_rest() {
  while (started_ < buckets_.size()) start_next();
}

/// One that runs out of memory is still the next, or it would meet the others' sum of the one
/// before.
void Buckets::start_next() {
  start(buckets_[started_]);
  ++started_;
}

/// A gradient may be elsewhere than the group's tensors, as an offloaded one is.
void Buckets::start(Bucket& bucket) {
  const c10::NoGradGuard no_grad;
  const at::Tensor flat = at::empty(
      {bucket.numel},
      at::TensorOptions(bucket.group->device()).dtype(reduce_type(bucket.weights.front())));
  bucket.sent.clear();
  int64_t offset = 0;
  for (const at::Tensor& weight : bucket.weights) {
    const at::Tensor& gradient = weight.grad();
    const at::Tensor place =
        place_in(flat, std::exchange(offset, offset + room_for(weight)), weight);
    gradient.defined() ? place.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient)
                       : place.zero_();
    if (const int64_t padding = room_for(weight) - weight.numel(); padding > 0)
      flat.narrow(0, offset - padding, padding).zero_();
    bucket.sent.push_back({decltype(Sent::gradient)(gradient.getIntrusivePtr()),
                           memory::Version(gradient.defined() ? gradient : weight)});
  }
  bucket.reduced = bucket.group->all_reduce(flat, "summing gradients");
}

bool Buckets::is_stale() const {
  for (const Bucket& bucket : std::span(buckets_).first(started_)) {
    for (size_t i = 0; i < bucket.weights.size(); ++i) {
      const Sent& sent = bucket.sent[i];
      if (sent.gradient._unsafe_get_target() != bucket.weights[i].grad().unsafeGetTensorImpl() ||
          !sent.version.is_current()) {
        return true;
      }
    }
  }
  return false;
}

void Buckets::write_back(Bucket& bucket, const GradientKinds& kinds) const {
  const at::Tensor flat = std::exchange(bucket.reduced, nullptr)();
  int64_t offset = 0;
  for (const at::Tensor& weight : bucket.weights) {
    const at::Tensor reduced =
        place_in(flat, std::exchange(offset, offset + room_for(weight)), weight);
    at::Tensor& gradient = weight.mutable_grad();
    const GradientKind kind = kinds.of(weight);
    if (kind == GradientKind::none) continue;
    if (kind == GradientKind::sparse) {
      gradient = reduced.to(weight.device(), weight.scalar_type()).to_sparse(1);
    } else if (is_frugal_ && gradient.defined() && !gradient.is_sparse()) {
      gradient.copy_(reduced);
    } else {
      gradient = reduced.to(weight.device(), weight.scalar_type(), /*non_blocking=*/false,
                            /*copy=*/is_frugal_);
    }
  }
}

void Buckets::finish(std::span<const at::Tensor> parameters, const GradientKinds& kinds,
                     bool again) {
  const c10::NoGradGuard no_grad;
  const size_t started = std::exchange(started_, 0);
  if (started == 0) lay_out(parameters);
  for (Bucket& bucket : std::span(buckets_).subspan(started)) {
    start(bucket);
    if (is_frugal_) write_back(bucket, kinds);
  }
  if (is_frugal_) return;
  for (Bucket& bucket : again ? std::span(buckets_) : std::span<Bucket>()) {
    bucket.reduced();
    start(bucket);
  }
  for (Bucket& bucket : buckets_) write_back(bucket, kinds);
}

bool Buffers::may_have_changed(const std::string& name, const at::Tensor& buffer) const {
  const auto seen = seen_.find(name);
  return buffer.nbytes() <= kSmallBytes || seen == seen_.end() ||
         seen->second.address != buffer.const_data_ptr() || !seen->second.version.is_current();
}

void Buffers::broadcast(const NamedTensors& buffers, int64_t from) {
  ProcessGroup& group = device_mesh_.for_gradients(gradient_axes());
  if (group.size() == 1) return;
  NamedTensors plain = buffers;
  std::erase_if(plain, [&](const auto& named) {
    return !memory::is_ordinary(named.second) || !named.second.is_non_overlapping_and_dense() ||
           named.second.device() != device_;
  });
  State::Dict own;
  for (const auto& [name, buffer] : plain) {
    own.emplace_back(name, State::Dict{{"bytes", static_cast<int64_t>(buffer.nbytes())},
                                       {"is_due", may_have_changed(name, buffer)}});
  }
  const std::vector<State> states = coordinator_.all_gather_now("sharing buffers", own);
  std::vector<std::unordered_map<std::string_view, const State*>> all(states.size());
  for (size_t rank = 0; rank < states.size(); ++rank) {
    for (const auto& [name, facts] : states[rank].dict()) all[rank][name] = &facts;
  }

  std::vector<at::Tensor> small;
  for (const auto& [name, buffer] : plain) {
    bool is_alike = true;
    bool is_due = false;
    for (auto& rank : all) {
      const State* other = rank[name];
      is_alike = is_alike && other && std::cmp_equal((*other)["bytes"].count(), buffer.nbytes());
      is_due = is_due || (other && (*other)["is_due"].flag());
    }
    if (!is_alike || !is_due) continue;
    const at::Tensor bytes = memory::bytes_spanned_by(buffer);
    if (buffer.nbytes() <= kSmallBytes) {
      small.push_back(bytes);
      continue;
    }
    group.broadcast(bytes, from, "sharing buffers");
    seen_.insert_or_assign(name, Seen{buffer.const_data_ptr(), memory::Version(buffer)});
  }
  if (small.empty()) return;
  const at::Tensor flat = at::cat(small);
  group.broadcast(flat, from, "sharing buffers");
  int64_t offset = 0;
  for (const at::Tensor& part : small) {
    part.copy_(flat.narrow(0, std::exchange(offset, offset + part.numel()), part.numel()));
  }
}

}  // namespace stoker::distributed
