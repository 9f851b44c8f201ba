#pragma once

#include "stoker/report.h"
