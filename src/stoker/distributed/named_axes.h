#pragma once

#include "stoker/distributed.h"
