#pragma once

#include "stoker/trees.h"
