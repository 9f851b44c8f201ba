// Makes the stand-in GPU an NVIDIA one. It runs the very jobs that nvcc compiles, with a loop for a
// block's threads. The build traps on a misaligned access, as a GPU does.

#include <torch/library.h>

#include <array>

#include "gpu_rules.h"
#include "stoker/kernels/cuda/launch.h"
#include "stoker/runtime/cuda.h"

namespace {

namespace cuda = stoker::kernels::cuda;

template <int Threads>
struct LoopThreadBlock {
  template <class Value>
  using PerThread = std::array<Value, Threads>;

  /// Last to first, so that a job cannot count on thread 0 going first.
  void for_each_thread(const auto& work) const {
    for (int thread = Threads - 1; thread >= 0; --thread) work(thread);
  }

  auto reduce(auto combine, const auto& term) const {
    auto total = term(0);
    for (int thread = 1; thread < Threads; ++thread) total = combine(total, term(thread));
    return total;
  }
};

int capability = 90;
int64_t launches = 0;

const char* run(const cuda::Job& job, c10::Stream /*stream*/) {
  ++launches;
  std::visit(
      []<class OneJob>(const OneJob& one) {
        for (int64_t block = one.blocks() - 1; block >= 0; --block)
          one.run(LoopThreadBlock<OneJob::kThreads>{}, block);
      },
      job.which);
  return nullptr;
}

const char* run_wrongly(const cuda::Job& job, c10::Stream stream) {
  cuda::Job wrong = job;
  if (auto* lion = std::get_if<cuda::Update<stoker::rules::Lion>>(&wrong.which)) lion->step.lr *= 2;
  if (auto* loss = std::get_if<cuda::CrossEntropyBackward>(&wrong.which)) loss->input.smoothing = 0;
  if (auto* head = std::get_if<cuda::CrossEntropyInPlace>(&wrong.which)) head->input.smoothing = 0;
  return run(wrong, stream);
}

const char* refuse(const cuda::Job& /*job*/, c10::Stream /*stream*/) {
  return "no kernel image is available";
}

/// `kernels` are "right", "wrong", "refused" or "not built". A capability of 0 is another maker's.
void set_driver(int64_t new_capability, const std::string& kernels) {
  capability = static_cast<int>(new_capability);
  stoker::runtime::use_cuda_driver(
      {c10::DeviceType::PrivateUse1,
       [](int /*index*/) { return capability > 0 ? std::optional(capability) : std::nullopt; },
       kernels == "right"     ? &run
       : kernels == "wrong"   ? &run_wrongly
       : kernels == "refused" ? &refuse
                              : nullptr,
       [](c10::Stream /*stream*/) { return is_capturing.load(); }});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stand_in, library) {
  library.def("set_driver", &set_driver);
  library.def("launches", [] { return launches; });
}
