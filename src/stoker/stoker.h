#pragma once

// Everything that a C++ program needs.

#include "stoker/core/option_json.h"
#include "stoker/ops/linear_cross_entropy.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/factory.h"
#include "stoker/optim/lr_schedule.h"
#include "stoker/optim/optimizers.h"
#include "stoker/optim/swa.h"
#include "stoker/precision/handler.h"
#include "stoker/runtime/pool.h"
#include "stoker/train/accelerator.h"
#include "stoker/train/verify.h"
