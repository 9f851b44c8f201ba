#pragma once

#include "stoker/hardware.h"
