#pragma once

namespace stoker::ops {

/// Throws if a `.view` that channels-last turned into a copy has since been written through, on the
/// calling thread. Call it when a forward pass ends.
void check_copied_views();

/// Forgets those views, after a forward pass that failed.
void forget_copied_views();

}  // namespace stoker::ops
