#include "stoker/engine/count.h"

#include <ATen/core/Reduction.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "stoker/dispatch/op_observer.h"
#include "stoker/ops/counted_labels.h"

namespace stoker::engine {
namespace {

constexpr int64_t kIgnoredLabel = -100;

bool all_equal(const auto& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

/// A list may have an entry for each sample, as one of images of different sizes does.
void collect_lengths(const Tree& field, std::vector<int64_t>& lengths) {
  if (const auto* tensor = field.as<at::Tensor>(); tensor && tensor->defined()) {
    if (tensor->dim() > 0) lengths.push_back(tensor->size(0));
  } else if (const auto* list = field.as<Tree::List>()) {
    lengths.push_back(std::ssize(*list));
  } else if (const auto* dict = field.as<Tree::Dict>()) {
    for (const auto& entry : *dict) collect_lengths(entry.second, lengths);
  }
}

std::vector<int64_t> lengths_of_fields(const Tree& batch) {
  std::vector<int64_t> lengths;
  if (const auto* fields = batch.as<Tree::List>()) {
    for (const Tree& field : *fields) collect_lengths(field, lengths);
  } else {
    collect_lengths(batch, lengths);
  }
  return lengths;
}

/// Not one that a compiler is tracing with.
bool holds_classes(const at::Tensor& tensor) {
  return tensor.defined() && c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) &&
         !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.key_set().has(c10::DispatchKey::FuncTorchBatched);
}

}  // namespace

Samples Samples::in(const Tree& batch) {
  std::vector<int64_t> rows;
  for (const at::Tensor& tensor : batch.tensors()) {
    if (tensor.dim() > 0 && !tensor.is_nested()) rows.push_back(tensor.size(0));
  }
  const std::vector<int64_t> lengths = lengths_of_fields(batch);
  const bool do_rows_agree = !rows.empty() && all_equal(rows);
  const bool do_lengths_agree = !lengths.empty() && all_equal(lengths);
  // Several lists of one length are the fields of that many samples, whatever their tensors' sizes.
  if (do_lengths_agree && (lengths.size() > 1 || !do_rows_agree || lengths[0] == rows[0])) {
    return {static_cast<double>(lengths[0]), false, {lengths[0]}};
  }
  if (rows.empty()) return {};
  if (do_rows_agree && !do_lengths_agree) return {static_cast<double>(rows[0]), false, {rows[0]}};
  rows.insert(rows.end(), lengths.begin(), lengths.end());
  return {static_cast<double>(rows[0]), true, rows};
}

DefaultCount::DefaultCount(const Tree& batch, bool is_from_labels) : batch_(&batch) {
  if (!is_from_labels) return;
  ops::forget_counted_labels();
  observer_.emplace(dispatch::OpObserver::Purpose::count,
                    [this](const dispatch::ObservedOp& op) { observe(op); });
}

void DefaultCount::observe(const dispatch::ObservedOp& op) {
  const std::string_view name = op.name();
  if (name != "aten::cross_entropy_loss" && name != "aten::nll_loss_nd") return;
  // Both take (input, target, weight, reduction, ignore_index).
  const c10::ArrayRef<const c10::IValue> arguments = op.inputs();
  if (arguments[3].toInt() == at::Reduction::Mean && holds_classes(arguments[1].toTensor()) &&
      arguments[4].isInt()) {
    seen_.push_back({arguments[1].toTensor(),
                     arguments[2].isTensor() ? arguments[2].toTensor() : at::Tensor(),
                     arguments[4].toInt()});
  }
}

double DefaultCount::Targets::count() const {
  if (const std::optional<double> known = ops::counted_weight_of(classes)) return *known;
  const c10::NoGradGuard no_grad;
  const at::Tensor counts = classes.ne(ignore_index);
  if (!class_weights.defined()) return counts.sum().item<double>();
  return class_weights.take(classes.mul(counts).to(at::kLong))
      .mul(counts)
      .sum(at::kFloat)
      .item<double>();
}

std::optional<double> DefaultCount::labels() const {
  if (!observer_) return std::nullopt;
  // Of several, such as a sentence's loss beside its tokens', the finest.
  const auto finest = std::ranges::max_element(
      seen_, {}, [](const Targets& targets) { return targets.classes.numel(); });
  if (finest != seen_.end()) return finest->count();
  const Tree* given = batch_->find("labels");
  const auto* classes = given ? given->as<at::Tensor>() : nullptr;
  if (!classes || !holds_classes(*classes)) return std::nullopt;
  return Targets{*classes, {}, kIgnoredLabel}.count();
}

double DefaultCount::value() const {
  const std::optional<double> counted = labels();
  return counted ? *counted : Samples::in(*batch_).count;
}

void GuessedCounts::note(const Tree& batch) {
  if (has_warned_) return;
  const Samples now = Samples::in(batch);
  const std::optional<Samples> before = std::exchange(previous_, now);
  if (!before || !(now.is_guess || before->is_guess) || now.sizes == before->sizes) return;
  has_warned_ = true;
  const Samples& guess = now.is_guess ? now : *before;
  const auto other =
      std::ranges::find_if(guess.sizes, [&](int64_t size) { return size != guess.sizes[0]; });
  TORCH_WARN("Stoker cannot tell whether a batch has ", guess.sizes[0], " samples or ", *other,
             ", and weighs it as ", guess.sizes[0],
             ". Return (loss, count) from the forward function, with the number of things that the "
             "loss is the mean over.");
}

}  // namespace stoker::engine
