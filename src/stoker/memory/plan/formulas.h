#pragma once

#include "stoker/memory.h"
