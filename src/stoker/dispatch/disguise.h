#pragma once

// A *disguised* tensor has the contiguous strides that it would have had without Stoker, while its
// memory is in another order. It is intercepted, so that ops come to ops/channels_last.cpp first.
// Anything else that asks for its memory, as `.data` and `data_ptr()` do, has it put in order
// first.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace stoker::dispatch {

/// How a disguised tensor is put in order: `contiguous(format)`, without autograd. The layer above
/// has the kernel for that, and sets this before it disguises any tensor.
inline at::Tensor (*copy_in_format)(const at::Tensor& tensor, at::MemoryFormat format) = nullptr;

bool is_disguised(const at::Tensor& tensor);

/// Whether it once was, and has since been put in order.
bool was_disguised(const at::Tensor& tensor);

/// An op's new result, which is not contiguous, as a model is to see it.
at::Tensor disguised(const at::Tensor& stored);

/// The same tensor to autograd, with the strides that its memory has, and intercepted. It keeps
/// that layout whatever becomes of the original. Any other tensor is returned as it is.
at::Tensor undisguised(const at::Tensor& tensor);

/// Undoes `undisguised`. A block that is recomputed keeps its inputs undisguised and is given this,
/// so that it finds them as it first did, and rounds in the same way.
at::Tensor disguised_again(const at::Tensor& tensor);

/// Makes a tensor that is disguised, or came from `undisguised`, an ordinary contiguous one.
void put_in_order(const at::Tensor& intercepted);

/// Stops intercepting a tensor that is no longer disguised because its memory was asked for.
void end_broken_disguise(const at::Tensor& tensor);

/// How to make a disguised tensor's values. An op that knows the recipe may do without them.
struct Recipe {
  virtual ~Recipe() = default;
  virtual void write(const at::Tensor& memory) const = 0;
};

/// A disguised channels-last tensor that has no memory until something asks for its values.
at::Tensor unwritten(at::IntArrayRef sizes, at::ScalarType type,
                     std::shared_ptr<const Recipe> recipe);

/// Does that to a disguised tensor that is new or unwritten.
void postpone(const at::Tensor& tensor, std::shared_ptr<const Recipe> recipe);

/// For a recipe: the present values of a tensor that is not disguised, whatever is written to it
/// later.
at::Tensor ingredient(const at::Tensor& tensor);

/// Null unless the tensor is disguised and unwritten.
std::shared_ptr<const Recipe> recipe_of(const at::Tensor& tensor);

template <class Kind>
std::shared_ptr<const Kind> recipe_as(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<const Kind>(recipe_of(tensor));
}

/// Sums over each channel of a tensor, which the op that made it took on the way.
struct ChannelSums {
  bool were_taken_against(const std::weak_ptr<const Recipe>& values) const {
    return !input.owner_before(values) && !values.owner_before(input);
  }

  std::vector<double> first, second;
  std::weak_ptr<const Recipe> input;  ///< What a gradient was summed against. Moments have none.
};

/// A disguised tensor keeps these until anything is given its memory.
void attach(const at::Tensor& tensor, std::shared_ptr<const ChannelSums> sums);
std::shared_ptr<const ChannelSums> sums_of(const at::Tensor& tensor);

/// Learns that a disguised tensor's memory was handed out, and may be written without autograd's
/// knowing.
struct Exposure {
  /// What the memory holds now. Undefined if it was not handed out, or an op has since changed it.
  at::Tensor values() const {
    return memory.defined() && memory._version() == version ? memory : at::Tensor();
  }

  at::Tensor memory;
  int64_t version = 0;
};

/// The same one for each call, until an op changes the tensor.
std::shared_ptr<const Exposure> exposure_of(const at::Tensor& tensor);

}  // namespace stoker::dispatch
