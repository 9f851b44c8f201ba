#pragma once

// A batch that is run in pieces.

#include <span>

#include "stoker/engine/loss.h"

namespace stoker::engine {

int64_t rows_of(const Tree& batch);

/// Rows [first, first + count) of each tensor that has the batch's leading size. Others stay whole.
Tree piece_of(const Tree& batch, int64_t first, int64_t count);

/// What the tensors take, not counting any larger memory that they are views of.
int64_t bytes_in(const Tree& batch);

struct Piece {
  int64_t rows;
  Outcome outcome;
};

/// The outcome of the whole. Tensors with a row for each sample are joined, and a "count" is
/// summed. Any other number is taken to be a mean, and weighted by the counts.
Outcome join(std::span<const Piece> pieces);

}  // namespace stoker::engine
