#include "stoker/data/batches.h"

namespace stoker {
namespace {

class ListedBatches final : public Batches {
 public:
  explicit ListedBatches(std::vector<Tree> batches) : batches_(std::move(batches)) {}

  void start(Position position) override { next_ = position.batch; }
  bool is_exhausted() const override { return next_ >= std::ssize(batches_); }
  std::optional<int64_t> size() const override { return batches_.size(); }
  std::string signature() const override {
    return c10::str("a list of ", batches_.size(), " batches");
  }
  std::string method() const override { return "used as given"; }

  std::optional<Tree> next() override {
    if (is_exhausted()) return std::nullopt;
    return batches_[next_++];
  }

 private:
  std::vector<Tree> batches_;
  int64_t next_ = 0;
};

}  // namespace

BatchesRef::BatchesRef(std::vector<Tree> batches)
    : batches_(std::make_shared<ListedBatches>(std::move(batches))) {}

}  // namespace stoker
