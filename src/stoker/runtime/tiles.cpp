#include "stoker/runtime/tiles.h"

#include "stoker/runtime/kernel_choice.h"

namespace stoker::runtime {

Isa tile_isa() { return fastest_isa(); }

}  // namespace stoker::runtime
