#include "stoker/data/batches.h"

#include "stoker/io/checksum.h"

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
    return signature() + (batches_.empty() ? "" : data::digest_of(batches_.front()));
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

std::string data::digest_of(const Tree& batch) {
  uint32_t crc = 0;
  for (const at::Tensor& tensor : batch.tensors()) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0) continue;
    const at::Tensor dense = tensor.detach().cpu().contiguous();
    crc = io::crc32c({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}, crc);
  }
  return io::to_hex(crc);
}

BatchesRef::BatchesRef(std::vector<Tree> batches)
    : batches_(std::make_shared<ListedBatches>(std::move(batches))) {}

}  // namespace stoker
