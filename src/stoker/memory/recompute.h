#pragma once

#include "stoker/memory.h"
#include "stoker/memory/forward_hooks.h"
