#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/options/linear.h>
#include <torch/nn/pimpl.h>

#include "stoker/quant/frozen.h"

namespace stoker::quant {

/// torch::nn::Linear, with a weight that `quantize_frozen` can replace. LibTorch's own cannot be
/// converted, since a model calls it by its type.
class LinearImpl : public torch::nn::Cloneable<LinearImpl> {
 public:
  LinearImpl(int64_t in_features, int64_t out_features)
      : LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}
  explicit LinearImpl(const torch::nn::LinearOptions& options);

  at::Tensor forward(const at::Tensor& input);

  /// Nothing until the weight is quantised.
  std::optional<Quantized> quantized_weight() const;

  void reset() override;

  // LibTorch would cast the integer buffers too.
  void to(at::Device device, at::ScalarType type, bool non_blocking = false) override;
  void to(at::ScalarType type, bool non_blocking = false) override;
  using Cloneable::to;

  torch::nn::LinearOptions options;
  at::Tensor weight;  ///< Undefined once it is quantised.
  at::Tensor bias;

 private:
  friend void quantize_frozen(torch::nn::Module&, std::string_view,
                              const std::vector<std::string>&);

  void replace_weight(Format format, const NamedTensors& buffers);

  Format format_ = Format::nf4;
  NamedTensors packed_;
};

TORCH_MODULE(Linear);

/// Quantises each `Linear` whose weight needs no gradient and is not tied to another kind of
/// module's, but for those in the modules that `skip` names. Throws, and changes nothing, if there
/// is none, or if a frozen torch::nn::Linear is not skipped.
void quantize_frozen(torch::nn::Module& model, std::string_view format,
                     const std::vector<std::string>& skip = {});

}  // namespace stoker::quant
