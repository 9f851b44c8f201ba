#pragma once

#include "stoker/profiling.h"
