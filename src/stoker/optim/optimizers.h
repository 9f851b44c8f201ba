#pragma once

#include "stoker/optimizers.h"
