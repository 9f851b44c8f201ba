#pragma once

#include "stoker/averages.h"
