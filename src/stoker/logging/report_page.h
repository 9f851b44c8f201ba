#pragma once

#include "stoker/logging.h"
