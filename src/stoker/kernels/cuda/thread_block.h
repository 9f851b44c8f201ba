#pragma once

// A CUDA job is a struct of raw pointers and sizes that is passed by value to its kernel. It has:
//
//   kThreads           the threads of a block
//   blocks()           how many blocks it needs
//   run(block, index)  the work of one block
//
// `run` is written for the block as a whole, and reaches its threads through a ThreadBlock:
//
//   block.for_each_thread(work)   calls work(thread) on every thread
//   block.reduce(combine, term)   combines every term(thread) in a fixed order, for all to read.
//                                 It is a barrier too.
//   ThreadBlock::PerThread<T>     a value that each thread keeps between those, as [thread]
//
// launch.cu has the GPU's ThreadBlock. The tests have one that is a loop, and so run the same jobs.

#include "stoker/kernels/job.h"

namespace stoker::kernels::cuda {

struct Sum {
  template <class Number>
  STOKER_HOST_DEVICE Number operator()(Number a, Number b) const {
    return a + b;
  }
};

/// Gives `b` if either is NaN.
struct Max {
  template <class Number>
  STOKER_HOST_DEVICE Number operator()(Number a, Number b) const {
    return a > b ? a : b;
  }
};

}  // namespace stoker::kernels::cuda
