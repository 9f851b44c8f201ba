#pragma once

// Everything that a C++ program needs.

#include "stoker/ops/linear_cross_entropy.h"
#include "stoker/optim/ema.h"
#include "stoker/runtime/pool.h"
#include "stoker/train/accelerator.h"
#include "stoker/train/verify.h"
