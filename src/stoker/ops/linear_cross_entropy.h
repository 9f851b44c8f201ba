#pragma once

#include "stoker/kernels.h"
