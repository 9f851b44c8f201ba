#include "stoker/data/stream.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "stoker/core/random.h"

namespace stoker {
namespace {

class StreamBatches final : public Batches {
 public:
  explicit StreamBatches(std::function<NextBatch()> open) : open_(std::move(open)) {}

  void start(Position position) override {
    next_ = 0;
    epoch_ = position.epoch;
    if (position.batch == 0) return void(start_ = generator_.get_state());
    const auto put_back = borrow_generator();
    generator_.set_state(start_.tensor());
    while (next_ < position.batch && next()) continue;
  }

  /// The first batch draws as it would in a plain loop, which is where loaders shuffle.
  std::optional<Tree> next() override {
    if (next_++ == 0) {
      seed_ =
          derive_seed(at::empty({}, at::kLong).random_(generator_.clone()).item<int64_t>(), epoch_);
      pass_ = open_();
      return read();
    }
    const auto put_back = borrow_generator();
    generator_.set_current_seed(derive_seed(seed_, next_));
    return read();
  }

  std::string signature() const override { return "a stream read by C++"; }
  std::string method() const override { return "used as given, and resumed by replay"; }
  State state_dict() const override { return start_; }
  void load_state_dict(const State& state) override { start_ = state; }

 private:
  c10::scope_exit<std::function<void()>> borrow_generator() {
    return c10::make_scope_exit(std::function<void()>(
        [this, state = generator_.get_state()] { generator_.set_state(state); }));
  }

  std::optional<Tree> read() {
    std::optional<Tree> batch = pass_ ? pass_() : std::nullopt;
    if (!batch) pass_ = nullptr;
    return batch;
  }

  std::function<NextBatch()> open_;
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  State start_;  ///< Of the generator, before the pass was opened.
  NextBatch pass_;
  uint64_t seed_ = 0;
  int64_t epoch_ = 0;
  int64_t next_ = 0;
};

}  // namespace

std::shared_ptr<Batches> stream_batches(std::function<NextBatch()> open) {
  TORCH_CHECK_VALUE(open, "stream_batches needs a function that opens the stream");
  return std::make_shared<StreamBatches>(std::move(open));
}

}  // namespace stoker
