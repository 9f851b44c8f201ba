// NCCL's rules for the stand-in GPU, over Gloo. It takes only that GPU's tensors, in parts that are
// whole 16-byte words. Its shutdown is a collective. And a collective blocks the host until all
// ranks have started it, as NCCL's may whenever the host synchronizes.

#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "stoker/distributed/comm/world.h"

namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

std::atomic<int64_t> all_reduces = 0;

/// The same memory, so that reading it does not count as a wait.
at::Tensor memory_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.is_contiguous(),
              "Tensors must be CUDA and dense");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), at::TensorOptions(tensor.dtype()));
}

void check_aligned(const at::Tensor& part) {
  TORCH_CHECK(part.nbytes() % 16 == 0, "a rank's part of ", part.nbytes(), " bytes is misaligned");
}

Work finished(const Work& work) {
  work->wait();
  return nullptr;
}

class StandInNccl final : public c10d::Backend {
 public:
  explicit StandInNccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): torch's signature.
  const std::string getBackendName() const override { return "nccl"; }

  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    ++all_reduces;
    std::vector values{memory_of(tensors[0])};
    return finished(gloo_->allreduce(values, options));
  }

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    std::vector values{memory_of(tensors[0])};
    return finished(gloo_->broadcast(values, options));
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    check_aligned(input);
    at::Tensor all = memory_of(output);
    at::Tensor own = memory_of(input);
    return finished(gloo_->_allgather_base(all, own, options));
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    check_aligned(output);
    std::vector sums{memory_of(input).clone()};
    gloo_->allreduce(sums)->wait();
    memory_of(output).copy_(sums[0][getRank()]);
    return nullptr;
  }

  void shutdown() override { gloo_->barrier()->wait(); }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

void use_nccl() {
  namespace distributed = stoker::distributed;
  distributed::use_backend(c10::DeviceType::PrivateUse1, [](const auto&... arguments) {
    return c10::make_intrusive<StandInNccl>(distributed::make_gloo(arguments...));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stand_in, library) {
  library.def("use_nccl", &use_nccl);
  library.def("all_reduces", [] { return all_reduces.load(); });
}
