#include <ATen/Parallel.h>

#include <algorithm>

#include "stoker/data.h"
#include "stoker/data/digest.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/limits.h"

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
  std::string fingerprint() const override {
    constexpr size_t kSampled = 16;
    std::string text = signature();
    for (size_t i = 0; i < batches_.size(); i += batches_.size() / kSampled + 1) {
      for (const at::Tensor& tensor : batches_[i].tensors()) text += data::digest_of(tensor);
    }
    return text;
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

int64_t data::Settings::cores() const { return std::max<int64_t>(usable_cores() / processes, 1); }

int64_t data::Settings::workers(int64_t asked) const {
  if (!turbo || num_workers == kOwnWorkers) return asked;
  if (num_workers >= 0) return std::min(num_workers, cores());
  if (asked > 0) return std::min(asked, cores());
  const int64_t busy = device.is_cpu() ? at::get_num_threads() : 1;
  return std::clamp<int64_t>(cores() - busy, 0, kMostAddedWorkers);
}

bool data::Settings::pins() const { return turbo && has_copy_streams(device); }

std::string Batches::digest(const Tree& latest) const { return data::digest_of(latest); }

BatchesRef::BatchesRef(std::vector<Tree> batches)
    : batches_(std::make_shared<ListedBatches>(std::move(batches))) {}

}  // namespace stoker
