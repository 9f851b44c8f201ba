// The one file that sees NCCL's declarations. It is a library of its own, since it needs torch's
// CUDA build, and world.cpp loads it when a group is on GPUs.

#define USE_C10D_NCCL

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else  // As in torch 2.16.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "stoker/distributed.h"

extern "C" void stoker_offer_nccl() {
  stoker::distributed::use_backend(
      c10::kCUDA, [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                     stoker::distributed::Timeout timeout) {
        const auto options = Nccl::Options::create();
        options->timeout = timeout;
        return c10::make_intrusive<Nccl>(store, rank, size, options);
      });
}
