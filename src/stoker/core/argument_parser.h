#pragma once

#include "stoker/arguments.h"
