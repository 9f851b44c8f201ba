#pragma once

// Everything that a C++ program needs.

#include "stoker/optim/ema.h"
#include "stoker/runtime/pool.h"
#include "stoker/train/accelerator.h"
#include "stoker/train/verify.h"
