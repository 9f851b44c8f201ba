#pragma once

#include "stoker/io/file.h"
