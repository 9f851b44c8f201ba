#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "stoker/kernels/recurrent.h"

namespace stoker::ops {

/// One layer of an LSTM or a GRU, over packed sequences.
struct RecurrentLayer {
  /// The hidden state, and for an LSTM the cell state.
  int64_t states() const { return cell == kernels::Cell::lstm ? 2 : 1; }
  int64_t weights_per_direction() const { return has_biases ? 4 : 2; }

  kernels::Cell cell;
  int64_t directions;
  bool has_biases;
  std::vector<int64_t> starts;  ///< As kernels::Sequences has them.
  /// Of the operands of the matmuls over all steps at once. The recurrence itself is always fp32.
  at::ScalarType matmul_type = at::kFloat;
  bool is_autocast = false;
};

/// The build that recurrent layers use, or nothing if they are left to torch.
std::optional<Isa> recurrence_isa();

/// Takes the input's rows, the first states and the weights in torch's order, all plain fp32 and of
/// fitting shapes. Returns the output's rows and the last states, and records its own backward.
std::vector<at::Tensor> run_recurrent_layer(Isa isa, const RecurrentLayer& layer,
                                            at::TensorList operands);

}  // namespace stoker::ops
