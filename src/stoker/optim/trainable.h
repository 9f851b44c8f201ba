#pragma once

#include "stoker/optim/saved.h"
