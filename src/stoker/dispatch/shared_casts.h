#pragma once

// On a GPU, the uses of one weight in a forward pass share the memory of its 16-bit cast.
//
// That is what torch's autocast has a cache for. Here each use keeps an autograd node of its own,
// and the memory lasts only as long as some use holds it.

namespace stoker::dispatch {

/// For when this thread's weights may have changed with no trace in their versions.
void forget_shared_casts();

}  // namespace stoker::dispatch
