#pragma once

// Everything that a C++ program needs.

#include "stoker/checkpoint/inspect.h"
#include "stoker/checkpoint/weights.h"
#include "stoker/core/option_json.h"
#include "stoker/data/indexed.h"
#include "stoker/data/stream.h"
#include "stoker/logging/report_page.h"
#include "stoker/logging/tensorboard.h"
#include "stoker/ops/linear_cross_entropy.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/factory.h"
#include "stoker/optim/lr_schedule.h"
#include "stoker/optim/optimizers.h"
#include "stoker/optim/swa.h"
#include "stoker/precision/handler.h"
#include "stoker/runtime/pool.h"
#include "stoker/train/accelerator.h"
#include "stoker/train/info.h"
#include "stoker/train/verify.h"
#include "stoker/trainer/state_manager.h"
#include "stoker/trainer/trainer.h"
