// Under autocast, torch hands an LSTM to oneDNN in 16 bits even where oneDNN has no such kernel and
// throws. It runs in fp32 then.

#include <ATen/ops/mkldnn_rnn_layer.h>

#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using Layer = at::_ops::mkldnn_rnn_layer;
using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

template <class Argument>
Argument widened_argument(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) return widened(argument);
  return argument;
}

constexpr auto kLayer = [](at::ScalarType type, const auto&... arguments) -> Routed<Results> {
  if (type == at::kBFloat16 && runtime::is_native_in_torch(type)) return kNothingToDo;
  return ByTorch{Layer::call(widened_argument(arguments)...),
                 "in fp32, as oneDNN lacks the type here"};
};

/// With Stoker's kernels off too.
struct InAnyScope : BeforeAutocast {
  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& /*scope*/) {
    return dispatch::autocast_type(at::kCPU);
  }
};

const FrontRoute<Layer, InAnyScope, kLayer> kLstm;

}  // namespace
}  // namespace stoker::ops
