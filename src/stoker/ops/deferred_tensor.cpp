#include "stoker/ops/deferred_tensor.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "stoker/dispatch/marks.h"
#include "stoker/dispatch/watchers.h"
#include "stoker/ops/deferred.h"

namespace stoker::ops {
namespace {

/// A view op asks for the storage, but reads nothing.
thread_local bool is_making_view = false;

class DeferredImpl final : public c10::TensorImpl {
 public:
  DeferredImpl(const c10::TensorImpl& like, std::shared_ptr<LogitMap> map,
               const c10::VariableVersion& version, bool may_change = true)
      : TensorImpl(c10::Storage(like.unsafe_storage()), like.key_set(), like.dtype()),
        map_(std::move(map)) {
    copy_tensor_metadata(&like, this, version, may_change);
    key_set_ = key_set_ | dispatch::kMark;
  }

  static DeferredImpl* of(const at::Tensor& tensor) {
    return dispatch::is_marked(tensor) ? dynamic_cast<DeferredImpl*>(tensor.unsafeGetTensorImpl())
                                       : nullptr;
  }

  const std::shared_ptr<LogitMap>& map() const { return map_; }

  // Every way to a tensor's memory that is not an op leads through one of these two.

  bool has_storage() const override {
    expose();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    expose();
    return TensorImpl::storage();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    if (!map_->family->is_stored() && !dispatch::is_watched()) {
      return c10::make_intrusive<DeferredImpl>(*this, map_, version, may_change);
    }
    map_->family->store();
    const at::Tensor copy(TensorImpl::shallow_copy_and_detach(version, may_change));
    dispatch::unmark(copy);
    return copy.getIntrusivePtr();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

  void release_resources() override {
    TensorImpl::release_resources();
    map_.reset();
  }

  /// A node, by its address and its number. Holding it would keep a graph alive.
  std::pair<const void*, uint64_t> known_history;

 private:
  void expose() const {
    if (!is_making_view && map_) map_->family->store();
  }

  std::shared_ptr<LogitMap> map_;
};

std::pair<const void*, uint64_t> identity_of_history(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  return {node.get(), node ? node->sequence_nr() : 0};
}

at::Tensor plain_tensor_over(c10::Storage storage, caffe2::TypeMeta type, at::IntArrayRef sizes,
                             at::IntArrayRef strides, int64_t offset) {
  const c10::InferenceMode ordinary(false);
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

/// Where each row is among those of the storage, for each place in the dimensions but `class_dim`.
/// Nothing if one of them does not begin with the first class.
std::optional<std::vector<int64_t>> row_slots(at::IntArrayRef sizes, at::IntArrayRef strides,
                                              int64_t offset, int64_t class_dim) {
  std::vector<int64_t> starts{offset};
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (dim == class_dim) continue;
    std::vector<int64_t> finer;
    for (const int64_t start : starts) {
      for (int64_t i = 0; i < sizes[dim]; ++i) finer.push_back(start + i * strides[dim]);
    }
    starts = std::move(finer);
  }
  const int64_t inner = strides[class_dim];
  const int64_t outer = inner * sizes[class_dim];
  for (int64_t& start : starts) {
    if (start % outer >= inner) return std::nullopt;
    start = start / outer * inner + start % outer;
  }
  return starts;
}

}  // namespace

std::optional<std::vector<int64_t>> LogitMap::rows_of(const at::Tensor& tensor, int64_t dim) const {
  if (tensor.numel() == 0 || tensor.size(dim) != classes || tensor.stride(dim) != class_stride) {
    return std::nullopt;
  }
  auto found = row_slots(tensor.sizes(), tensor.strides(), tensor.storage_offset(), dim);
  if (found)
    std::ranges::transform(*found, found->begin(), [&](int64_t slot) { return rows[slot]; });
  return found;
}

std::optional<LogitMap> LogitMap::of_copy(const at::Tensor& tensor, at::IntArrayRef strides) const {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const auto taken = rows_of(tensor, dim);
    const auto slots = taken ? row_slots(tensor.sizes(), strides, 0, dim) : std::nullopt;
    if (!taken || !slots) continue;
    LogitMap copy = *this;
    copy.class_stride = strides[dim];
    copy.rows.resize(slots->size());
    for (size_t i = 0; i < slots->size(); ++i) copy.rows[(*slots)[i]] = (*taken)[i];
    return copy;
  }
  return std::nullopt;
}

at::Tensor unfilled(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, options.dtype().itemsize());
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(nullptr, options.device()),
                       c10::GetAllocator(options.device().type()), /*resizable=*/true);
  return plain_tensor_over(std::move(storage), options.dtype(), sizes, strides, 0);
}

at::Tensor deferred(const at::Tensor& unfilled, LogitMap map) {
  return at::detail::make_tensor<DeferredImpl>(*unfilled.unsafeGetTensorImpl(),
                                               std::make_shared<LogitMap>(std::move(map)),
                                               c10::VariableVersion(0));
}

at::Tensor as_unfilled(const at::Tensor& deferred) {
  return plain_tensor_over(deferred.unsafeGetTensorImpl()->unsafe_storage(), deferred.dtype(),
                           deferred.sizes(), deferred.strides(), deferred.storage_offset());
}

LogitMap* map_of(const at::Tensor& tensor) {
  const DeferredImpl* const impl = DeferredImpl::of(tensor);
  return impl ? impl->map().get() : nullptr;
}

bool is_deferred(const at::Tensor& tensor) {
  const LogitMap* const map = map_of(tensor);
  return map && !map->family->is_stored();
}

void store_deferred(const at::Tensor& tensor) {
  const LogitMap* const map = map_of(tensor);
  if (!map) return;
  map->family->store();
  dispatch::unmark(tensor);
}

// Another thread may have unmarked the tensor by now, so these three do not ask whether it is.

bool has_known_history(const at::Tensor& deferred) {
  const auto& impl = static_cast<const DeferredImpl&>(*deferred.unsafeGetTensorImpl());
  return !deferred.requires_grad() ||
         (deferred.grad_fn() && impl.known_history == identity_of_history(deferred));
}

void note_history(const at::Tensor& deferred) {
  static_cast<DeferredImpl&>(*deferred.unsafeGetTensorImpl()).known_history =
      identity_of_history(deferred);
}

at::Tensor deferred_view(const at::Tensor& deferred, c10::function_ref<at::Tensor()> op) {
  namespace autograd = torch::autograd;
  const c10::impl::ExcludeDispatchKeyGuard inside(dispatch::kMark);
  const auto done = c10::make_scope_exit(
      [outer = std::exchange(is_making_view, true)] { is_making_view = outer; });
  // torch gives the view its history, but not our kind of TensorImpl.
  const at::Tensor plain = op();
  const c10::TensorImpl& like = *plain.unsafeGetTensorImpl();
  at::Tensor view = at::detail::make_tensor<DeferredImpl>(
      like, static_cast<const DeferredImpl&>(*deferred.unsafeGetTensorImpl()).map(),
      like.version_counter(), like.allow_tensor_metadata_change());
  if (plain.is_view()) {
    const autograd::DifferentiableViewMeta& meta = *autograd::impl::get_view_autograd_meta(plain);
    view = autograd::make_variable_differentiable_view(
        view, autograd::ViewInfo(meta.get_backward_view().base_, nullptr, nullptr), std::nullopt,
        /*shared_view_info=*/true, meta.get_creation_meta());
  }
  if (plain.grad_fn())
    autograd::impl::set_gradient_edge(view, autograd::impl::gradient_edge(plain));
  if (has_known_history(deferred)) note_history(view);
  return view;
}

}  // namespace stoker::ops
