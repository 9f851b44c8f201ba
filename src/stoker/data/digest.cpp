#include "stoker/data/digest.h"

#include "stoker/core/tensors.h"
#include "stoker/io/bytes.h"
#include "stoker/io/checksum.h"

namespace stoker::data {

std::string digest_of(const Tree& batch) {
  uint32_t crc = 0;
  for (const at::Tensor& tensor : batch.tensors()) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.numel() == 0) continue;
    if (tensor.is_meta()) continue;
    const at::Tensor dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    if (!is_plain_cpu(dense)) continue;
    crc = io::crc32c({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}, crc);
  }
  return io::to_hex(crc);
}

uint32_t sampled_checksum(const at::Tensor& tensor, uint32_t before) {
  constexpr size_t kSamples = 256;
  if (!tensor.defined() || tensor.is_nested()) return before;
  std::string seen;
  for (const int64_t size : tensor.sizes()) seen += io::bytes_of(size);
  if (is_plain_cpu(tensor) && tensor.numel() > 0) {
    const at::Tensor dense = tensor.detach().contiguous();
    const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    const size_t width = dense.element_size();
    // Odd, so as not to stay in one column.
    const size_t stride = (bytes.size() / width / kSamples | 1) * width;
    for (size_t at = 0; at < bytes.size(); at += stride) seen += bytes.substr(at, width);
  }
  return io::crc32c(seen, before);
}

void warn_of_inexact_resume(const std::string& evidence) {
  TORCH_WARN("The run goes on, but may not see the data that the unbroken run would: ", evidence,
             ". If the loader draws from a generator of its own, make that an attribute of its "
             "data set or sampler. If it keeps any other state, save that too: by register_state, "
             "or in an attached trainer by a callback's state.");
}

}  // namespace stoker::data
