#pragma once

#include "stoker/checkpoints.h"
