#pragma once

#include "stoker/precision.h"
