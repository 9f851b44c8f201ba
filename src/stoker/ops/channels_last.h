#pragma once

// How an op on channels-last activations is given a better way than to run on their memory as it
// is.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/FunctionRef.h>

#include <initializer_list>
#include <optional>
#include <string_view>

#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"

namespace stoker::ops {

using dispatch::attach, dispatch::ChannelSums, dispatch::sums_of;
using dispatch::BoxedOp;
using dispatch::disguised, dispatch::is_disguised, dispatch::undisguised;
using dispatch::Exposure, dispatch::exposure_of;
using dispatch::ingredient, dispatch::postpone, dispatch::unwritten;
using dispatch::Recipe, dispatch::recipe_as, dispatch::recipe_of;

/// A recipe's values, in new channels-last memory of the shape and type of `like`.
inline at::Tensor written(const Recipe& recipe, const at::Tensor& like) {
  at::Tensor memory = at::empty(like.sizes(), like.options(), at::MemoryFormat::ChannelsLast);
  recipe.write(memory);
  return memory;
}

/// Runs an op that is indifferent to layout, and disguises its results. If `keeps_recipes`,
/// unwritten arguments are passed on, and saved, as they are.
void run_on_stored(const BoxedOp& op, bool keeps_recipes = false);

/// Starts a stretch of channels-last activations: gives `convolve` a copy of the input in that
/// order, and disguises its result. Nothing if such a stretch is not to start here.
std::optional<at::Tensor> start_channels_last(
    const at::Tensor& input, const at::Tensor& weight,
    c10::function_ref<at::Tensor(const at::Tensor&)> convolve);

/// Offers `attempt` the calls of some of ATen's ops that would go to `run_on_stored`, in a scope
/// with Stoker's kernels. It replaces the arguments with the results, or returns false and leaves
/// them. Unless `counted_as` is empty, the calls that it takes are reported under that name.
///
/// A checkpoint must be given the same tensors to save in both of its passes, even if one of them
/// is read in only one. So under any saved-tensor hook a shortcut leaves nothing unwritten, and
/// torch's own nodes do the saving.
struct Shortcut {
  using Attempt = bool (*)(const BoxedOp& op);

  Shortcut(std::initializer_list<std::string_view> ops, Attempt attempt,
           std::string_view counted_as = {}) noexcept;
};

/// `sum({0, 2, 3})` of plain channels-last images in fp32, as for a bias's gradient.
at::Tensor sum_over_pixels(const at::Tensor& images);

}  // namespace stoker::ops
