#pragma once

#include "stoker/quantization.h"
