#include "stoker/memory/plan/recorder.h"

#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/memory/offload/buffer.h"
#include "stoker/ops/deferred.h"

namespace stoker::memory {
namespace {

constexpr int kNone = Profile::kNone;

/// Keeping small tensors costs little, and they are often statistics that a backward divides by.
constexpr int64_t kSmallestFreed = 4096;

/// Those of a matmul, a convolution or attention, roughly, and else 0.
int64_t flops_of(std::string_view op, std::span<const at::Tensor> inputs) {
  if (op == "aten::addmm" || op == "aten::baddbmm") {
    op = "aten::mm";
    inputs = inputs.subspan(std::min<size_t>(inputs.size(), 1));
  }
  if (inputs.size() < 2 || inputs[0].numel() == 0 || inputs[1].dim() < 2) return 0;
  const at::Tensor& left = inputs[0];
  const at::Tensor& right = inputs[1];
  if (op == "aten::linear") return 2 * left.numel() * right.size(0);
  if (op == "aten::mm" || op == "aten::bmm" || op == "aten::matmul") {
    return 2 * left.numel() * right.size(-1);
  }
  if (op == "aten::scaled_dot_product_attention") return 4 * left.numel() * right.size(-2);
  const bool is_convolution = op.starts_with("aten::conv") && left.dim() == right.dim();
  return is_convolution ? 2 * left.numel() / left.size(1) * right.numel() : 0;
}

/// By the batch's own statistics.
bool is_batch_norm(const dispatch::ObservedOp& op) {
  constexpr size_t kIsTraining = 5;
  return std::string_view(op.name()) == "aten::batch_norm" && op.inputs()[kIsTraining].toBool();
}

std::vector<at::Tensor> ordinary_inputs_of(const dispatch::ObservedOp& op) {
  std::vector<at::Tensor> inputs;
  dispatch::for_each_tensor(op.inputs(), [&](const at::Tensor& input) {
    if (at::Tensor stored = dispatch::undisguised(input); is_ordinary(stored)) {
      inputs.push_back(std::move(stored));
    }
  });
  return inputs;
}

}  // namespace

struct Recorder::Item : SavedStorage {
  Item(const at::Tensor& tensor, std::shared_ptr<Recorder> recorder)
      : SavedStorage(tensor.storage()),
        recorder(std::move(recorder)),
        // Masks and indices may decide the shapes of a backward pass, so they cannot be made up.
        can_free(this->recorder->frees_idle_ && size() >= kSmallestFreed &&
                 (tensor.is_floating_point() || this->recorder->store_)) {}

  ~Item() {
    const std::scoped_lock lock(recorder->mutex_);
    if (idle_span == kNone || !recorder->gauge_) return;
    recorder->profile_.idle_spans[idle_span].end = recorder->now() + 1;
    if (has_memory()) recorder->kept_bytes_ -= size();
  }

  Item(const Item&) = delete;
  Item& operator=(const Item&) = delete;

  std::shared_ptr<Recorder> recorder;
  bool can_free;
  bool is_saved = false;
  int block = kNone;
  int input_of = kNone;
  int idle_span = kNone;
  Chunks stored;
};

/// Lasts as long as the save, which is until its node has run.
struct Recorder::WeightInUse {
  ~WeightInUse() { recorder->unpacked_weight_bytes_ -= bytes; }

  std::shared_ptr<Recorder> recorder;
  int64_t bytes = 0;
};

Recorder::Recorder(c10::Device device, Limit limit, std::span<const at::Tensor> weights,
                   bool frees_idle, std::shared_ptr<OffloadStore> store)
    : device_(device),
      gauge_(std::make_unique<Gauge>(device, limit)),
      frees_idle_(frees_idle),
      store_(std::move(store)),
      room_bytes_(limit.room_bytes) {
  for (const at::Tensor& weight : weights) weights_.insert(weight.storage().unsafeGetStorageImpl());
}

bool Recorder::is_weight(const at::Tensor& tensor) const {
  return is_ordinary(tensor) && weights_.contains(tensor.storage().unsafeGetStorageImpl());
}

/// Deferred logits hold on to the copy of a weight that is offloaded.
int64_t Recorder::bytes_held_by_deferred() const {
  int64_t bytes = 0;
  for (const at::Tensor& weight : ops::weights_of_deferred()) {
    if (is_weight(weight)) bytes += bytes_spanned_by(weight).numel();
  }
  return bytes;
}

void Recorder::end_moment() {
  gauge_->check();
  const int64_t peak = gauge_->take_peak();
  profile_.need_bytes = std::max(profile_.need_bytes, peak);
  moment_.peak_bytes = peak - kept_at_start_;
  profile_.moments.push_back(moment_);
}

void Recorder::release_idle() {
  end_moment();
  std::erase_if(in_use_, [&](const std::weak_ptr<Item>& weak) {
    const std::shared_ptr<Item> item = weak.lock();
    if (!item || !item->is_idle()) return !item;
    if (item->is_saved) {
      item->idle_span = static_cast<int>(profile_.idle_spans.size());
      profile_.idle_spans.push_back(
          {item->size(), now(), std::numeric_limits<int>::max(), item->block, item->input_of});
      release(*item);
    } else {
      profile_.blocks[item->input_of].input_bytes += item->size();
    }
    std::erase(block_inputs_, item);
    return true;
  });
  begin_moment();
}

/// Storing takes time, so it begins once a third of the room is taken.
void Recorder::release(Item& item) {
  if (!item.can_free || (store_ && gauge_->bytes() < room_bytes_ / 3)) {
    kept_bytes_ += item.size();
    return;
  }
  if (store_) {
    const dispatch::NoObserversGuard unwatched;
    item.stored = store_->allocate_chunks(item.size());
    store_->copy(OffloadStore::Direction::from_device, bytes_of(item.storage()), item.stored);
  }
  item.free_memory();
}

/// The engine holds a gradient until its node is over, which is within the next moment. So that
/// moment leaves it out, and we hold it to the end.
void Recorder::begin_moment(const at::Tensor& new_gradient) {
  kept_bytes_ += total_bytes({&new_gradient, 1}) - total_bytes({&last_gradient_, 1});
  last_gradient_ = new_gradient;
  gauge_->take_peak();
  kept_at_start_ = kept_bytes_;
  moment_ = {gauge_->bytes() - kept_bytes_, 0, op_weight_bytes_ + unpacked_weight_bytes_};
  moment_.weight_bytes += bytes_held_by_deferred();
}

void Recorder::begin_op(const dispatch::ObservedOp& op) {
  if (op_depth_++ > 0) return;
  const std::vector<at::Tensor> inputs = ordinary_inputs_of(op);
  const std::scoped_lock lock(mutex_);
  if (is_batch_norm(op)) profile_.has_batch_norm = true;
  for (const at::Tensor& input : inputs) {
    if (!is_weight(input)) continue;
    op_weight_bytes_ += bytes_spanned_by(input).numel();
    if (block_ != kNone && block_weights_.insert(input.storage().unsafeGetStorageImpl()).second) {
      profile_.blocks[block_].weight_bytes += size_of(input.storage());
    }
  }
  moment_.weight_bytes =
      std::max(moment_.weight_bytes, op_weight_bytes_ + bytes_held_by_deferred());
  if (block_ != kNone) profile_.blocks[block_].flops += flops_of(op.name(), inputs);
}

void Recorder::end_op() {
  if (--op_depth_ == 0) op_weight_bytes_ = 0;
}

std::shared_ptr<Recorder::Item> Recorder::item_for(const at::Tensor& tensor) {
  if (!SavedStorage::suits(tensor, device_) || is_weight(tensor)) return nullptr;
  std::shared_ptr<Item> item = known_.find(tensor.storage());
  if (!item) {
    known_.add(item = std::make_shared<Item>(tensor, shared_from_this()));
    in_use_.push_back(item);
  }
  return item;
}

void Recorder::enter_block(std::span<const at::Tensor> inputs) {
  const std::scoped_lock lock(mutex_);
  release_idle();
  block_ = static_cast<int>(profile_.blocks.size());
  profile_.blocks.push_back({now()});
  block_weights_.clear();
  for (const at::Tensor& input : inputs) {
    dispatch::store_deferred(input);  // As a recomputed block's will be.
    input_versions_.emplace_back(block_, Version(input));
    const std::shared_ptr<Item> item = item_for(dispatch::undisguised(input));
    if (!item || item->input_of != kNone) continue;
    item->input_of = block_;
    block_inputs_.push_back(item);
  }
}

void Recorder::leave_block() noexcept {
  profile_.blocks[std::exchange(block_, kNone)].end = now() + 1;
}

dispatch::Unpack Recorder::pack(const at::Tensor& tensor, dispatch::Unpack fetch) {
  const std::scoped_lock lock(mutex_);
  release_idle();
  if (const std::shared_ptr<Item> item = fetch ? nullptr : item_for(tensor)) {
    item->block = !std::exchange(item->is_saved, true) || item->block == block_ ? block_ : kNone;
    fetch = [item, metadata = TensorMetadata(tensor)] {
      item->recorder->restore(*item);
      return metadata.within(item->lend(item.use_count() == 1));
    };
  } else if (!fetch) {
    const std::shared_ptr<WeightInUse> use(new WeightInUse{shared_from_this()});
    fetch = [use, tensor, bytes = is_weight(tensor) ? bytes_spanned_by(tensor).numel() : 0] {
      Recorder& recorder = *use->recorder;
      recorder.unpacked_weight_bytes_ += bytes - std::exchange(use->bytes, bytes);
      recorder.moment_.weight_bytes =
          recorder.unpacked_weight_bytes_ + recorder.bytes_held_by_deferred();
      return tensor;
    };
  }
  return [self = shared_from_this(), fetch = std::move(fetch), block = block_,
          version = Version(tensor)] {
    if (self->store_) version.check();
    const std::scoped_lock held(self->mutex_);
    self->note_unpack(block);
    return fetch();
  };
}

void Recorder::note_unpack(int block) {
  if (!gauge_ && store_) return;
  TORCH_CHECK(gauge_, "this graph was made while memory was being planned, and has no values");
  end_moment();
  begin_moment();
  if (block == kNone) return;
  Profile::Block& owner = profile_.blocks[block];
  if (owner.replay == kNone) owner.replay = now();
  owner.done = now() + 1;
}

void Recorder::restore(Item& item) {
  if (item.idle_span == kNone) return;
  const int span = std::exchange(item.idle_span, kNone);
  if (gauge_) profile_.idle_spans[span].end = now();
  if (item.has_memory()) {
    kept_at_start_ = kept_bytes_ -= item.size();
    return;
  }
  item.allocate_memory();
  const dispatch::NoObserversGuard unwatched;
  if (!store_) return void(bytes_of(item.storage()).zero_());
  store_->copy(OffloadStore::Direction::to_device, bytes_of(item.storage()), item.stored);
  item.stored.clear();
}

void Recorder::end_forward() {
  const std::scoped_lock lock(mutex_);
  release_idle();
  block_inputs_.clear();
  for (const auto& [block, version] : input_versions_) {
    if (!version.is_current()) profile_.blocks[block].are_inputs_changed = true;
  }
}

void Recorder::take_gradient(const at::Tensor& leaf, bool counts) {
  const std::scoped_lock lock(mutex_);
  end_moment();
  if (counts && with_gradient_.insert(leaf.unsafeGetTensorImpl()).second) {
    profile_.gradients.push_back(
        {total_bytes({&leaf.grad(), 1}), now(), is_weight(leaf) && is_ordinary(leaf.grad())});
  }
  at::Tensor gradient = std::exchange(leaf.mutable_grad(), {});
  const bool is_all_of_its_memory = is_ordinary(gradient) && is_resident(gradient, device_) &&
                                    gradient.storage().nbytes() == gradient.nbytes();
  if (!is_all_of_its_memory) gradient.reset();
  begin_moment(gradient);
}

void Recorder::keep_gradient(const at::Tensor& leaf, bool is_new) {
  const std::scoped_lock lock(mutex_);
  end_moment();
  // A hook that steps the optimizer during backward has dropped it already.
  if (const at::Tensor& gradient = leaf.grad();
      gradient.defined() && with_gradient_.insert(leaf.unsafeGetTensorImpl()).second) {
    // It may be a view of much more, as of the buckets of an all-reduce.
    const int64_t bytes = std::min(total_bytes({&gradient, 1}),
                                   gradient.numel() * static_cast<int64_t>(gradient.itemsize()));
    profile_.gradients.push_back({bytes, now(), is_weight(leaf) && is_ordinary(gradient)});
    if (is_new && !OffloadBuffer::of(gradient)) kept_bytes_ += bytes;
  }
  begin_moment();
}

void Recorder::stop() {
  const std::scoped_lock lock(mutex_);
  gauge_.reset();
  block_inputs_.clear();
  last_gradient_.reset();
}

Profile Recorder::finish() {
  const std::scoped_lock lock(mutex_);
  end_moment();
  profile_.output_bytes = std::max<int64_t>(gauge_->bytes() - kept_bytes_, 0);
  stop();
  return std::move(profile_);
}

}  // namespace stoker::memory
