#include <c10/core/GradMode.h>

#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/memory.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/offload/manager.h"
#include "stoker/memory/offload/store.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/memory/tensor_metadata.h"
#include "stoker/memory/train_state.h"
#include "stoker/ops/deferred.h"

namespace stoker {
namespace {

using memory::Gauge;
using memory::in_units;
using memory::Limit;
using Direction = memory::OffloadStore::Direction;

/// What the options of a RAMVRAM or a RAMVRAMModel come to.
struct OffloadSetup {
  OffloadSetup(const OffloadOptions& options, double default_percent) {
    const c10::Device device = choose_device(options.device);
    const double percent = options.max_vram_percent.value_or(default_percent);
    TORCH_CHECK_VALUE(percent > 0 && percent <= 100,
                      "max_vram_percent must be above 0 and at most 100, but got ", percent);
    TORCH_CHECK_VALUE(!device.is_cpu() || options.ram_budget == OptionValue(),
                      "ram_budget is for a GPU's second tier; on the CPU, set budget");
    memory::prepare_to_count(device);
    const std::optional<int64_t> budget = memory::budget_bytes("budget", options.budget, device);
    whole_bytes = budget.value_or(memory_of(device).total_bytes);
    limit_bytes =
        budget.value_or(static_cast<int64_t>(static_cast<double>(whole_bytes) * percent / 100));
    store = std::make_shared<memory::OffloadStore>(
        device, memory::OffloadStore::Options{
                    options.spill_dir, options.pin_memory,
                    memory::budget_bytes("ram_budget", options.ram_budget, c10::kCPU)});
  }

  std::shared_ptr<memory::OffloadStore> store;
  int64_t limit_bytes;
  int64_t whole_bytes;  ///< The budget if there is one, or else the device's memory.
};

/// The limit begins when backward first reaches one of the outputs.
void limit_backward(const Tree& outputs, c10::Device device, Limit limit) {
  const auto limited = std::make_shared<std::atomic<int>>(-1);
  for (const at::Tensor& output : outputs.tensors()) {
    if (!output.grad_fn() || dispatch::is_deferred(output)) continue;
    dispatch::before_backward_of(output, [=] {
      if (limited->exchange(dispatch::running_backward()) == dispatch::running_backward()) return;
      const auto gauge = std::make_shared<Gauge>(device, limit);
      dispatch::at_end_of_backward([gauge] { gauge->check(); });
    });
  }
}

}  // namespace

struct RAMVRAM::Entry {
  memory::TensorMetadata metadata;
  int64_t bytes;
  at::Tensor tensor;  ///< Undefined while it is offloaded.
  memory::Chunks chunks;
  std::list<int64_t>::iterator use;
};

RAMVRAM::RAMVRAM(const OffloadOptions& options) {
  const OffloadSetup setup(options, /*default_percent=*/85);
  store_ = setup.store;
  whole_bytes_ = setup.whole_bytes;
  stats_.limit_bytes = setup.limit_bytes;
}

RAMVRAM::~RAMVRAM() = default;
RAMVRAM::RAMVRAM(RAMVRAM&&) noexcept = default;
RAMVRAM& RAMVRAM::operator=(RAMVRAM&&) noexcept = default;

RAMVRAM::Entry& RAMVRAM::entry_of(int64_t id) {
  const auto found = entries_.find(id);
  TORCH_CHECK_INDEX(found != entries_.end(), "the store has no tensor with the id ", id,
                    "; use an id that store() gave, and that was not removed");
  return *found->second;
}

void RAMVRAM::count(const Entry& entry, int sign) {
  const bool is_here = entry.tensor.defined();
  (is_here ? stats_.on_device : stats_.offloaded) += sign;
  (is_here ? stats_.device_bytes : stats_.offloaded_bytes) += sign * entry.bytes;
}

memory::Chunks RAMVRAM::copy_out(const at::Tensor& dense) {
  const at::Tensor bytes = memory::bytes_spanned_by(dense);
  memory::Chunks chunks = store_->allocate_chunks(bytes.numel());
  store_->copy(Direction::from_device, bytes, chunks);
  ++stats_.offloads;
  return chunks;
}

void RAMVRAM::make_room(int64_t bytes) {
  while (stats_.device_bytes + bytes > stats_.limit_bytes) offload_oldest();
}

int64_t RAMVRAM::store(const at::Tensor& tensor) {
  const at::Tensor values =
      tensor.defined() ? tensor.detach().resolve_conj().resolve_neg() : tensor;
  TORCH_CHECK_TYPE(memory::is_ordinary(values),
                   "only a dense tensor that has values can be stored; convert this one first");
  const auto bytes = static_cast<int64_t>(values.nbytes());
  const auto add = [&](Entry entry) {
    count(entry, 1);
    entries_.emplace(next_id_, std::make_unique<Entry>(std::move(entry)));
    return next_id_++;
  };
  if (bytes > stats_.limit_bytes) {
    const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
    return add({memory::TensorMetadata(dense), bytes, {}, copy_out(dense)});
  }
  make_room(bytes);
  const allocator::SpillGuard on_device(nullptr);
  const at::Tensor copy =
      values.to(store_->device(), values.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  return add({memory::TensorMetadata(copy), bytes, copy, {}, uses_.insert(uses_.end(), next_id_)});
}

at::Tensor RAMVRAM::get(int64_t id) {
  Entry& entry = entry_of(id);
  if (entry.tensor.defined()) {
    uses_.splice(uses_.end(), uses_, entry.use);
    return entry.tensor;
  }
  TORCH_CHECK_WITH(OutOfMemoryError, entry.bytes <= stats_.limit_bytes, "tensor ", id, " has ",
                   in_units(entry.bytes), ", and the store's limit is ",
                   in_units(stats_.limit_bytes), "; raise the budget, or store it in parts");
  make_room(entry.bytes);
  const allocator::SpillGuard on_device(nullptr);
  const c10::Storage storage = memory::new_storage(entry.bytes, store_->device());
  store_->copy(Direction::to_device, memory::bytes_of(storage), entry.chunks);
  count(entry, -1);
  entry.tensor = entry.metadata.at_start_of(storage);
  entry.chunks.clear();
  entry.use = uses_.insert(uses_.end(), id);
  count(entry, 1);
  ++stats_.restores;
  return entry.tensor;
}

void RAMVRAM::offload(int64_t id) {
  Entry& entry = entry_of(id);
  if (!entry.tensor.defined()) return;
  TORCH_CHECK_VALUE(memory::bytes_spanned_by(entry.tensor).numel() == entry.bytes, "tensor ", id,
                    " was resized in place; remove it, and store it again");
  entry.chunks = copy_out(entry.tensor);
  entry.metadata = memory::TensorMetadata(entry.tensor);
  count(entry, -1);
  entry.tensor.reset();
  uses_.erase(entry.use);
  count(entry, 1);
}

std::optional<int64_t> RAMVRAM::offload_oldest() {
  if (uses_.empty()) return std::nullopt;
  const int64_t id = uses_.front();
  offload(id);
  return id;
}

void RAMVRAM::remove(int64_t id) {
  const Entry& entry = entry_of(id);
  count(entry, -1);
  if (entry.tensor.defined()) uses_.erase(entry.use);
  entries_.erase(id);
}

void RAMVRAM::clear() {
  while (!entries_.empty()) remove(entries_.begin()->first);
}

double RAMVRAM::usage() const {
  return 100 * static_cast<double>(stats_.device_bytes) / static_cast<double>(whole_bytes_);
}

std::string RAMVRAM::report() const {
  return c10::str("RAMVRAM: ", stats_.on_device, " tensors of ", in_units(stats_.device_bytes),
                  " on ", store_->device(), ", within ", in_units(stats_.limit_bytes), "; ",
                  stats_.offloaded, " of ", in_units(stats_.offloaded_bytes), " in ",
                  store_->describe(), "; ", stats_.offloads, " offloads and ", stats_.restores,
                  " restores");
}

RAMVRAMModel::RAMVRAMModel(ModelRef model, const OffloadOptions& options)
    : model_(std::move(model)) {
  const OffloadSetup setup(options, /*default_percent=*/80);
  store_ = setup.store;
  limit_bytes_ = setup.limit_bytes;
  int64_t largest = 0;
  for (const at::Tensor& weight : memory::offloadable_weights(*model_, device(), true)) {
    largest = std::max(largest, memory::bytes_spanned_by(weight).numel());
  }
  TORCH_CHECK_VALUE(2 * largest <= limit_bytes(), "the limit of ", in_units(limit_bytes()),
                    " cannot hold the model's largest weight and its gradient; the budget must be "
                    "more than '",
                    memory::as_budget(2 * largest), "'");
  const int64_t spare = limit_bytes() - 2 * largest;
  weights_ = std::make_shared<memory::OffloadedWeights>(model_, store_, /*is_exclusive=*/true);
  weights_->set_prefetch_bytes(std::min(spare / 4, 3 * largest));
  weights_->adopt();
  activations_ = std::make_shared<memory::OffloadedActivations>(store_, spare / 4);
}

c10::Device RAMVRAMModel::device() const { return store_->device(); }
OffloadTraffic RAMVRAMModel::traffic() const { return store_->traffic(); }

Tree RAMVRAMModel::run(const std::function<Tree(const Tree&)>& forward, const Tree& inputs) {
  weights_->end_pass();
  weights_->adopt();
  const int64_t resident = memory::resident_bytes(memory::weights_and_buffers(*model_), device());
  Limit limit{limit_bytes() - resident, limit_bytes()};
  Gauge gauge(device(), limit);
  Tree outputs;
  {
    // Weights are copied to the device only within a scope of the thread's own.
    std::optional<dispatch::Scope> scope;
    if (!dispatch::is_in_own_scope()) scope.emplace(dispatch::unchanged_scope(device().type()));
    memory::PlannedHooks hooks(weights_, activations_, /*recomputed_blocks=*/0);
    outputs = forward(inputs.map([&](const at::Tensor& input) {
      return input.device() == device() ? input : input.to(device());
    }));
    hooks.make_room();
  }
  // Logits that have no loss beside them are about to be read, and that belongs within the limit.
  const std::vector<at::Tensor> tensors = outputs.tensors();
  if (std::ranges::none_of(tensors, [](const at::Tensor& each) { return each.dim() == 0; })) {
    std::ranges::for_each(tensors, dispatch::store_deferred);
  }
  gauge.check();
  limit.room_bytes -= gauge.bytes();
  limit_backward(outputs, device(), limit);
  if (!c10::GradMode::is_enabled()) weights_->end_pass();
  return outputs;
}

std::string RAMVRAMModel::report() const {
  return c10::str(
      "RAMVRAMModel: ",
      in_units(memory::total_bytes(memory::offloadable_weights(*model_, device(), true))),
      " of weights visit ", device(), " within ", in_units(limit_bytes()), "; ",
      store_->describe_traffic());
}

}  // namespace stoker
