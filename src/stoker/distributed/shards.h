#pragma once

#include "stoker/distributed/partition.h"
