#include "stoker/distributed/placement.h"

#include <mutex>
#include <regex>
#include <unordered_set>

#include "stoker/core/state.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::distributed {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

std::mutex mutex;
std::vector<WeakTensor>& split_so_far = *new std::vector<WeakTensor>;

bool is_of_experts(const std::string& name) {
  return name.ends_with("experts_up") || name.ends_with("experts_down");
}

/// Each parameter under each of its names, first names first.
NamedTensors with_every_name(const Model& model) {
  NamedTensors all = model.parameters();
  std::unordered_map<std::string, size_t> places;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].second.numel() > 0) places[identity_of(all[i].second)] = i;
  }
  const State state = model.state_dict();
  for (const auto& [name, entry] : state.dict()) {
    const auto* tensor = entry.as<at::Tensor>();
    const auto found = tensor ? places.find(identity_of(*tensor)) : places.end();
    if (found != places.end() && all[found->second].first != name) {
      all.emplace_back(name, at::Tensor(all[found->second].second));
    }
  }
  return all;
}

/// What the rules say, with the experts and "fsdp" filled in. A rule without axes keeps it whole.
PartitionSpec spec_for(const std::string& name, const at::Tensor& weight,
                       const std::optional<PartitionSpec>& ruled, const Mesh& mesh) {
  if (ruled && ruled->axes().empty() && !name.ends_with("bias")) return {};
  PartitionSpec spec = ruled.value_or(PartitionSpec());
  for (const Axis axis : spec.axes()) {
    TORCH_CHECK_VALUE(
        axis == Axis::fsdp || axis == Axis::tp ||
            (axis == Axis::ep && is_of_experts(name) && spec.dim_of(axis) == 0),
        "a partition rule splits '", name, "' over '", name_of(axis),
        "'; a weight can be split over 'fsdp' and 'tp', and the experts of a MixtureOfExperts over "
        "'ep'");
  }
  spec.dims.resize(weight.dim());
  if (is_of_experts(name) && weight.dim() == 3 && !spec.dim_of(Axis::ep)) {
    spec.dims[0].insert(spec.dims[0].begin(), Axis::ep);
  }
  // A rank's shards must make up its part of the other axes, so "fsdp" comes last.
  std::optional<int64_t> dim = spec.dim_of(Axis::fsdp);
  if (dim) std::erase(spec.dims[*dim], Axis::fsdp);
  const std::vector<int64_t> sizes = Box::of("'" + name + "'", weight.sizes(), spec, mesh, 0).sizes;
  if (!dim && weight.is_floating_point()) dim = auto_partition_spec(sizes, mesh).dim_of(Axis::fsdp);
  if (dim) {
    TORCH_CHECK_VALUE(sizes[*dim] >= mesh.size(Axis::fsdp), "the spec '",
                      ruled.value_or(spec).text(), "' cannot divide '", name, "', of shape ",
                      weight.sizes(), ", over ", mesh.size(Axis::fsdp),
                      " ranks; change the rule or the mesh");
    spec.dims[*dim].push_back(Axis::fsdp);
  }
  for (Axes& axes : spec.dims) std::erase_if(axes, [&](Axis axis) { return mesh.size(axis) == 1; });
  return spec;
}

void check_each_matches(std::span<const PartitionRule> rules, const NamedTensors& weights) {
  for (const PartitionRule& rule : rules) {
    const std::vector<PartitionRule> alone{{rule.pattern, {}}};
    TORCH_CHECK_VALUE(std::ranges::any_of(match_partition_rules(alone, weights), std::identity(),
                                          &std::optional<PartitionSpec>::has_value),
                      "the partition rule '", rule.pattern,
                      "' matches no parameter; their names are such as '",
                      weights.empty() ? "" : weights[weights.size() / 2].first, "'");
  }
}

/// A quantised weight is no parameter, so a rule would pass over it and split only its bias.
void check_splits_nothing_quantized(std::span<const PartitionRule> rules, const Model& model) {
  const std::regex codes("(nf4|q8_0)_codes$");
  NamedTensors weights;
  const State state = model.state_dict();
  for (const auto& [name, entry] : state.dict()) {
    const auto* tensor = entry.as<at::Tensor>();
    if (tensor && std::regex_search(name, codes))
      weights.emplace_back(std::regex_replace(name, codes, "weight"), *tensor);
  }
  const std::vector<std::optional<PartitionSpec>> ruled = match_partition_rules(rules, weights);
  for (size_t i = 0; i < weights.size(); ++i) {
    TORCH_CHECK_VALUE(!ruled[i].value_or(PartitionSpec()).dim_of(Axis::tp),
                      "a partition rule splits '", weights[i].first,
                      "' over 'tp', but that weight is quantised; leave its layer out of the "
                      "rules, or do not quantise it");
  }
}

void make_shard(const at::Tensor& tensor, const Box& box) {
  tensor.set_data(box.within(tensor.variable_data()).clone(at::MemoryFormat::Contiguous));
}

}  // namespace

Placement::Placement(const Model& model, const Mesh& mesh, std::span<const PartitionRule> rules,
                     int64_t rank) {
  const NamedTensors weights = with_every_name(model);
  if (mesh.size(Axis::tp) > 1) check_splits_nothing_quantized(rules, model);
  check_each_matches(rules, weights);
  const std::vector<std::optional<PartitionSpec>> ruled = match_partition_rules(rules, weights);
  std::unordered_map<const c10::TensorImpl*, std::vector<size_t>> places;
  for (size_t i = 0; i < weights.size(); ++i) {
    places[weights[i].second.unsafeGetTensorImpl()].push_back(i);
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto& [name, weight] = weights[i];
    const std::vector<size_t>& own = places[weight.unsafeGetTensorImpl()];
    if (own.front() != i || !memory::is_ordinary(weight)) continue;
    const auto first = std::ranges::find_if(own, [&](size_t at) { return ruled[at].has_value(); });
    const PartitionSpec spec = spec_for(name, weight, ruled[first == own.end() ? i : *first], mesh);
    if (spec.axes().empty()) continue;
    by_weight_[weight.unsafeGetTensorImpl()] = splits_.size();
    std::vector<std::string> names;
    for (const size_t at : own) by_name_[names.emplace_back(weights[at].first)] = splits_.size();
    splits_.push_back({names, weight, weight.sizes().vec(), spec,
                       Box::of(name, weight.sizes(), spec, mesh, rank),
                       mesh.index(axes_but(spec.axes()), rank) == 0});
  }

  const auto has_work = [&](Axis axis) {
    return mesh.size(axis) == 1 || std::ranges::any_of(splits_, [&](const Split& split) {
             return split.spec.dim_of(axis).has_value();
           });
  };
  TORCH_CHECK_VALUE(has_work(Axis::tp),
                    "the mesh has 'tp', but no partition rule splits a weight "
                    "over it; pass partition_rules, such as llama_rules()");
  TORCH_CHECK_VALUE(has_work(Axis::ep), "the mesh has 'ep', but the model has no MixtureOfExperts");
}

const Split* Placement::find(const at::Tensor& weight) const {
  const auto found = by_weight_.find(weight.unsafeGetTensorImpl());
  return found == by_weight_.end() ? nullptr : &splits_[found->second];
}

const Split* Placement::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &splits_[found->second];
}

void Placement::split_weights() const {
  const std::scoped_lock lock(mutex);
  std::erase_if(split_so_far, [](const WeakTensor& weight) { return weight.expired(); });
  for (const Split& split : splits_) {
    split.weight.mutable_grad().reset();
    make_shard(split.weight, split.box);
    split_so_far.emplace_back(split.weight.getIntrusivePtr());
  }
}

void Placement::split_alike(const NamedTensors& tensors) const {
  for (const auto& [name, tensor] : tensors) {
    const Split* split = find(name);
    if (split && tensor.sizes() == split->whole) make_shard(tensor, split->box);
  }
}

void check_is_whole(const Model& model) {
  const std::scoped_lock lock(mutex);
  if (split_so_far.empty()) return;
  std::unordered_set<const c10::TensorImpl*> shards;
  for (const WeakTensor& shard : split_so_far) shards.insert(shard._unsafe_get_target());
  for (const auto& [name, weight] : model.parameters()) {
    TORCH_CHECK_VALUE(
        !shards.contains(weight.unsafeGetTensorImpl()), "'", name,
        "' is a shard that an earlier Accelerator made; build the model anew, and load "
        "that one's full_state_dict() or checkpoint");
  }
}

}  // namespace stoker::distributed
