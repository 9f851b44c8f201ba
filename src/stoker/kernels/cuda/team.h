#pragma once

// A CUDA job is a struct of raw pointers and sizes that is passed by value to its kernel. It has:
//
//   kThreads           the threads of a block
//   blocks()           how many blocks it needs
//   run(team, block)   the work of one block
//
// `run` is written for the block as a whole, and reaches its threads through `team`:
//
//   team.each(work)              calls work(thread) on every thread
//   team.reduce(combine, term)   combines every term(thread) in a fixed order, for all to read.
//                                No thread goes on until all have given their term.
//   Team::Each<T>                a value that each thread keeps between those, as [thread]
//
// launch.cu has the team of a GPU. The tests have one that is a loop, and so run the same jobs.

#include "stoker/kernels/host_device.h"

namespace stoker::kernels::cuda {

struct Sum {
  template <class Number>
  STOKER_HOST_DEVICE Number operator()(Number a, Number b) const {
    return a + b;
  }
};

/// Gives `b` if either is NaN.
struct Larger {
  template <class Number>
  STOKER_HOST_DEVICE Number operator()(Number a, Number b) const {
    return a > b ? a : b;
  }
};

}  // namespace stoker::kernels::cuda
