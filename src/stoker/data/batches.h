#pragma once

#include "stoker/data.h"
#include "stoker/data/digest.h"
