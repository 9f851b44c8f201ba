#pragma once

#include "stoker/data.h"
