#include "stoker/data/indexed.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorIndexing.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randperm.h>

#include <deque>

#include "stoker/core/random.h"
#include "stoker/core/single_thread.h"
#include "stoker/core/worker.h"
#include "stoker/data/digest.h"

namespace stoker {
namespace {

uint64_t draw_seed(const at::Generator& generator) {
  return at::empty({}, at::kLong).random_(generator).item<int64_t>();
}

struct DataSet {
  int64_t samples;
  Fetch fetch;
};

DataSet gathering(const TensorSamples& samples) {
  const std::vector<at::Tensor> all = samples.tensors.tensors();
  TORCH_CHECK_VALUE(!all.empty(), "batches need a tensor to be gathered from, but got ",
                    samples.tensors.describe());
  for (const at::Tensor& tensor : all) {
    TORCH_CHECK_VALUE(tensor.dim() > 0 && tensor.size(0) == all[0].size(0),
                      "every tensor must have a row for each sample, but got shapes ",
                      all[0].sizes(), " and ", tensor.sizes());
  }
  const auto gather = [samples](const at::Tensor& indices, const at::Generator& /*random*/) {
    const at::Tensor chosen = samples.rows_of ? samples.rows_of(indices) : indices;
    return samples.tensors.map([&](const at::Tensor& tensor) {
      const at::Tensor near = chosen.to(tensor.device());
      // index_select would first copy the whole of a tensor that is not contiguous.
      return tensor.is_contiguous() ? tensor.index_select(0, near)
                                    : tensor.index({near}).contiguous();
    });
  };
  return {samples.count.value_or(all[0].size(0)), gather};
}

class IndexedBatches final : public Batches {
 public:
  /// Fetching `is_gather` if it takes no randomness, and is too quick to be worth a thread.
  IndexedBatches(std::function<DataSet()> current, BatchOptions options, bool is_gather,
                 bool seeds_once = false)
      : current_(std::move(current)),
        data_(current_()),
        options_(std::move(options)),
        is_gather_(is_gather),
        seeds_once_(seeds_once) {
    at_least(0).check("samples", data_.samples);
    at_least(1).check("batch_size", options_.batch_size);
    at_least(0).check("num_workers", options_.num_workers);
  }

  void configure(const data::Settings& settings) override {
    drop_prefetched();
    settings_ = settings;
    worker_count_ = is_gather_ ? 0 : settings.workers(options_.num_workers);
  }

  void start(Position position) override {
    drop_prefetched();
    data_ = current_();
    at::Generator generator = options_.generator.value_or(at::detail::getDefaultCPUGenerator());
    if (position.batch == 0) {
      draws_seed_ = !seeds_once_ || start_.is_none();
      start_ = generator.get_state();
    } else {
      generator = at::detail::createCPUGenerator();
      generator.set_state(start_.tensor());
    }
    draw_order(generator);
    next_ = position.batch + settings_.rank;
  }

  std::optional<Tree> next() override {
    if (is_exhausted()) return std::nullopt;
    if (is_gather_) data_.fetch = current_().fetch;
    if (worker_count_ == 0) return make(std::exchange(next_, next_ + settings_.ranks));
    prefetch();
    Prefetched first = std::move(prefetched_.front());
    prefetched_.pop_front();
    next_ += settings_.ranks;
    first.done.get();
    return std::move(*first.batch);
  }

  void release_workers() override {
    drop_prefetched();
    workers_.clear();
  }

  bool is_exhausted() const override { return next_ >= batches_of(data_.samples); }
  std::optional<int64_t> size() const override { return batches_of(data_.samples); }

  State state_dict() const override {
    return draws_seed_ ? start_ : State(State::Dict{{"without_seed", start_}});
  }

  void load_state_dict(const State& state) override {
    draws_seed_ = !state.as<State::Dict>();
    start_ = draws_seed_ ? state : state["without_seed"];
  }

  State generators() const override {
    return options_.generator ? State(options_.generator->get_state()) : State();
  }

  void set_generators(const State& state) override {
    if (options_.generator && !state.is_none()) options_.generator->set_state(state.tensor());
  }

  std::string signature() const override {
    const int64_t samples = current_().samples;
    return c10::str(samples, options_.shuffle ? " shuffled" : "", " samples in ",
                    batches_of(samples), " batches of ", options_.batch_size);
  }

  std::string fingerprint() const override {
    const DataSet data = current_();
    if (!is_gather_ || data.samples == 0) return signature();
    constexpr int64_t kSampled = 64;  // Two folds may differ only in their middles.
    const at::Tensor spread = at::arange(0, data.samples, data.samples / kSampled + 1, at::kLong);
    return signature() + data::digest_of(data.fetch(spread, at::Generator()));
  }

  std::optional<int64_t> batch_size() const override { return options_.batch_size; }
  bool skips_for_ranks() const override { return true; }
  bool may_hide_state(Position /*position*/) const override { return !is_gather_; }

  std::optional<int64_t> workers() const override {
    return is_gather_ || !settings_.turbo ? std::nullopt : std::optional(worker_count_);
  }

  std::string method() const override {
    return (is_gather_ ? "gathered whole, with no workers" : c10::str(worker_count_, " workers")) +
           (settings_.pins() ? ", pinned" : "");
  }

 private:
  struct Prefetched {
    std::shared_ptr<Tree> batch;
    std::future<void> done;
  };

  int64_t batches_of(int64_t samples) const {
    const bool has_short = !options_.drop_last && samples % options_.batch_size != 0;
    return samples / options_.batch_size + (has_short ? 1 : 0);
  }

  /// Makes the draws of Python's DataLoader and RandomSampler, the unused last one included.
  void draw_order(const at::Generator& generator) {
    if (draws_seed_) seed_ = draw_seed(generator);
    if (!options_.shuffle) {
      order_ = at::arange(data_.samples, at::kLong);
    } else if (options_.generator) {
      order_ = at::randperm(data_.samples, generator, at::kLong);
      at::randperm(data_.samples, generator, at::kLong);
    } else {
      order_ = at::randperm(data_.samples, at::detail::createCPUGenerator(draw_seed(generator)),
                            at::kLong);
    }
  }

  Tree make(int64_t batch) const {
    const int64_t first = batch * options_.batch_size;
    const at::Tensor indices =
        order_.narrow(0, first, std::min(options_.batch_size, data_.samples - first));
    Tree made = data_.fetch(
        indices,
        is_gather_ ? at::Generator() : at::detail::createCPUGenerator(derive_seed(seed_, batch)));
    if (!settings_.pins()) return made;
    return made.map(
        [](const at::Tensor& leaf) { return leaf.is_cpu() ? leaf.pin_memory() : leaf; });
  }

  void prefetch() {
    while (std::ssize(workers_) < worker_count_) workers_.emplace_back();
    const int64_t stride = settings_.ranks;
    const int64_t end = std::min(batches_of(data_.samples),
                                 next_ + (1 + worker_count_ * settings_.prefetch_factor) * stride);
    for (int64_t batch = next_ + std::ssize(prefetched_) * stride; batch < end; batch += stride) {
      const auto made = std::make_shared<Tree>();
      const auto job = [this, made, batch] {
        const SingleThreadGuard alone;
        *made = make(batch);
      };
      prefetched_.push_back({made, workers_[batch / stride % worker_count_].post(job)});
    }
  }

  void drop_prefetched() {
    for (const Prefetched& prefetched : prefetched_) prefetched.done.wait();
    prefetched_.clear();
  }

  std::function<DataSet()> current_;
  DataSet data_;
  BatchOptions options_;
  bool is_gather_;
  bool seeds_once_;
  data::Settings settings_;
  int64_t worker_count_ = 0;

  State start_;  ///< Of the generator, before the epoch was drawn.
  bool draws_seed_ = true;
  uint64_t seed_ = 0;
  at::Tensor order_;
  int64_t next_ = 0;
  std::deque<Prefetched> prefetched_;
  std::deque<Worker> workers_;  ///< Last, so that their jobs end before the rest does.
};

}  // namespace

std::shared_ptr<Batches> sample_batches(int64_t samples, Fetch fetch, BatchOptions options) {
  TORCH_CHECK_VALUE(fetch, "sample_batches needs a function that fetches a batch");
  return std::make_shared<IndexedBatches>(
      [data = DataSet{samples, std::move(fetch)}] { return data; }, std::move(options),
      /*is_gather=*/false);
}

std::shared_ptr<Batches> tensor_batches(const Tree& tensors, BatchOptions options) {
  return changing_tensor_batches([tensors] { return TensorSamples{tensors}; }, std::move(options));
}

std::shared_ptr<Batches> changing_tensor_batches(std::function<TensorSamples()> current,
                                                 BatchOptions options, bool seeds_once) {
  return std::make_shared<IndexedBatches>(
      [current = std::move(current)] { return gathering(current()); }, std::move(options),
      /*is_gather=*/true, seeds_once);
}

}  // namespace stoker
