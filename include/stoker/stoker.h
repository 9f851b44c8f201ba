#pragma once

// Everything that a C++ program needs.

#include "stoker/accelerator.h"
#include "stoker/arguments.h"
#include "stoker/averages.h"
#include "stoker/checkpoints.h"
#include "stoker/data.h"
#include "stoker/distributed.h"
#include "stoker/enable.h"
#include "stoker/hardware.h"
#include "stoker/kernels.h"
#include "stoker/logging.h"
#include "stoker/memory.h"
#include "stoker/optimizers.h"
#include "stoker/precision.h"
#include "stoker/profiling.h"
#include "stoker/quantization.h"
#include "stoker/trainer.h"
#include "stoker/trees.h"
#include "stoker/verify.h"
