#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <limits>

#include "stoker/core/random.h"
#include "stoker/data.h"
#include "stoker/data/digest.h"
#include "stoker/data/draw_log.h"

namespace stoker {
namespace {

class StreamBatches final : public Batches {
 public:
  explicit StreamBatches(std::function<NextBatch()> open) : open_(std::move(open)) {}

  void configure(const data::Settings& settings) override {
    is_read_alike_ = settings.is_read_alike;
  }

  void start(Position position) override {
    epoch_ = position.epoch;
    read_ = {};
    if (position.batch == 0) {
      epoch_state_ = {.start = generator_.get_state(), .seeded_from = kNeverSeeded};
    } else {
      replay(position.batch);
    }
    if (is_read_alike_)
      epoch_state_.seeded_from = std::min(epoch_state_.seeded_from, position.batch);
  }

  std::optional<Tree> next() override {
    const int64_t index = read_.batches;
    const auto before = data::Twister::of(generator_);
    std::optional<Tree> batch = read();
    if (index > 0) epoch_state_.draws.note(index, before, data::Twister::of(generator_));
    epoch_state_.read = read_;
    return batch;
  }

  std::string signature() const override { return "a stream read by C++"; }
  std::string method() const override { return "used as given, and resumed by replay"; }
  bool may_hide_state(Position position) const override { return position.batch == 0; }

  State state_dict() const override {
    return State::Dict{{"start", epoch_state_.start},
                       {"seeded_from", epoch_state_.seeded_from},
                       {"draws", epoch_state_.draws.state_dict()},
                       {"batches", epoch_state_.read.batches},
                       {"checksum", int64_t{epoch_state_.read.checksum}}};
  }

  void load_state_dict(const State& state) override {
    // The first format has the generator's state alone.
    if (!state.as<State::Dict>()) return void(epoch_state_ = {.start = state});
    epoch_state_ = {state["start"],
                    state["seeded_from"].integer(),
                    data::DrawLog(state["draws"]),
                    {state["batches"].count(), static_cast<uint32_t>(state["checksum"].count())}};
  }

 private:
  static constexpr int64_t kNeverSeeded = std::numeric_limits<int64_t>::max();

  struct Read {
    int64_t batches = 0;
    uint32_t checksum = 0;
  };

  /// What it takes to read an epoch again.
  struct EpochState {
    State start;  ///< Of the generator, before the epoch was opened.
    /// Ranks that read alike cannot draw in turn with training, so each batch gets a seed.
    int64_t seeded_from = 0;
    data::DrawLog draws;
    Read read;
  };

  void replay(int64_t batches) {
    const auto put_back = borrow_generator();
    generator_.set_state(epoch_state_.start.tensor());
    bool is_same = true;
    while (read_.batches < batches) {
      epoch_state_.draws.recall(read_.batches, data::Twister::of(generator_)).put_in(generator_);
      if (!read()) break;
      if (read_.batches == epoch_state_.read.batches)
        is_same = read_.checksum == epoch_state_.read.checksum;
    }
    if (!is_same || read_.batches < std::min(batches, epoch_state_.read.batches)) {
      data::warn_of_inexact_resume("read again, the stream gave other batches than before");
    }
    epoch_state_.read = read_;
  }

  std::optional<Tree> read() {
    const int64_t index = read_.batches;
    if (index == 0) {
      seed_ =
          derive_seed(at::empty({}, at::kLong).random_(generator_.clone()).item<int64_t>(), epoch_);
      next_ = open_();
    }
    // The first batch always draws as it would in a plain loop, since that is where loaders
    // shuffle.
    if (index == 0 || index < epoch_state_.seeded_from) return take();
    const auto put_back = borrow_generator();
    generator_.set_current_seed(derive_seed(seed_, index + 1));
    return take();
  }

  std::optional<Tree> take() {
    std::optional<Tree> batch = next_ ? next_() : std::nullopt;
    if (!batch) {
      next_ = nullptr;
      return batch;
    }
    ++read_.batches;
    for (const at::Tensor& tensor : batch->tensors()) {
      read_.checksum = data::sampled_checksum(tensor, read_.checksum);
    }
    return batch;
  }

  c10::scope_exit<std::function<void()>> borrow_generator() {
    return c10::make_scope_exit(std::function<void()>(
        [this, state = generator_.get_state()] { generator_.set_state(state); }));
  }

  std::function<NextBatch()> open_;
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  bool is_read_alike_ = false;
  EpochState epoch_state_;
  NextBatch next_;
  Read read_;
  uint64_t seed_ = 0;
  int64_t epoch_ = 0;
};

}  // namespace

std::shared_ptr<Batches> stream_batches(std::function<NextBatch()> open) {
  TORCH_CHECK_VALUE(open, "stream_batches needs a function that opens the stream");
  return std::make_shared<StreamBatches>(std::move(open));
}

}  // namespace stoker
