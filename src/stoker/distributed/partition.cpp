#include "stoker/distributed/partition.h"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <regex>

#include "stoker/core/text.h"
#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {
namespace {

constexpr std::string_view kArrow = " -> ";

/// A collective costs more than so few numbers save.
constexpr int64_t kFewestSharded = 1024;

std::regex compiled(const std::string& pattern) {
  try {
    return std::regex(pattern);
  } catch (const std::regex_error& error) {
    TORCH_CHECK_VALUE(false, "the partition rule '", pattern,
                      "' is not a regular expression in ECMAScript's syntax: ", error.what());
  }
}

Tree map_with_specs(const Tree& tree, std::span<const PartitionSpec> specs, const auto& change) {
  const size_t count = tree.tensors().size();
  TORCH_CHECK_VALUE(specs.size() == 1 || specs.size() == count, "there are ", specs.size(),
                    " specs for ", count, " tensors; give one for each, or one for all");
  size_t next = 0;
  return tree.map(
      [&](const at::Tensor& tensor) { return change(tensor, specs[next++ % specs.size()]); });
}

/// Made at the first use, and again once the job is another.
ProcessGroup& everyone() {
  static auto& group = *new std::unique_ptr<ProcessGroup>;
  if (!group || group->size() != world_size() || group->rank() != rank()) {
    const auto session = std::make_shared<Session>(std::chrono::minutes(10));
    group = std::make_unique<ProcessGroup>(session, "trees", session->all_ranks(), at::kCPU);
  }
  return *group;
}

}  // namespace

PartitionSpec PartitionSpec::parse(std::string_view text) {
  PartitionSpec spec;
  for (const std::string& dim : tokenize(text, ",")) {
    Axes axes;
    for (const std::string& name : tokenize(lower_case(dim) == "none" ? "" : dim, "+")) {
      axes.push_back(axis_named(name));
      TORCH_CHECK_VALUE(!spec.dim_of(axes.back()) && std::ranges::count(axes, axes.back()) == 1,
                        "the partition spec '", text, "' has the axis '", name, "' twice");
    }
    spec.dims.push_back(std::move(axes));
  }
  return spec;
}

std::string PartitionSpec::text() const {
  std::vector<std::string> entries;
  for (const Axes& axes : dims) {
    std::vector<std::string_view> names;
    std::ranges::transform(axes, std::back_inserter(names), &name_of);
    entries.push_back(axes.empty() ? "None" : c10::Join("+", names));
  }
  return c10::Join(",", entries);
}

Axes PartitionSpec::axes() const {
  Axes all;
  for (const Axes& axes : dims) all.insert(all.end(), axes.begin(), axes.end());
  return all;
}

std::optional<int64_t> PartitionSpec::dim_of(Axis axis) const {
  for (int64_t dim = 0; dim < std::ssize(dims); ++dim) {
    if (std::ranges::count(dims[dim], axis) > 0) return dim;
  }
  return std::nullopt;
}

PartitionRule PartitionRule::parse(const std::string& text) {
  const size_t arrow = text.rfind(kArrow.substr(0, 3));
  TORCH_CHECK_VALUE(arrow != std::string::npos,
                    "a partition rule is a pair of a regular expression and a spec, or text such "
                    "as 'q_proj -> tp,None', but got '",
                    text, "'");
  return {text.substr(0, arrow), PartitionSpec::parse(text.substr(arrow + 3))};
}

std::vector<std::string> llama_rules() {
  return {c10::str(R"((q|k|v|gate|up)_proj\.|lm_head\.)", kArrow, kColumnWise),
          c10::str(R"((o|down)_proj\.|embed_tokens\.)", kArrow, kRowWise)};
}

std::vector<std::optional<PartitionSpec>> match_partition_rules(
    std::span<const PartitionRule> rules, const NamedTensors& tensors) {
  std::vector<std::optional<PartitionSpec>> specs(tensors.size());
  for (const PartitionRule& rule : rules) {
    const std::regex pattern = compiled(rule.pattern);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [name, tensor] = tensors[i];
      if (specs[i] || !std::regex_search(name, pattern)) continue;
      PartitionSpec spec = rule.spec;
      if (tensor.dim() == 1 && name.ends_with("bias") && spec.dims.size() > 1) spec.dims.resize(1);
      while (std::ssize(spec.dims) > tensor.dim() && spec.dims.back().empty()) spec.dims.pop_back();
      TORCH_CHECK_VALUE(std::ssize(spec.dims) <= tensor.dim(), "the partition rule '", rule.pattern,
                        "' gives '", rule.spec.text(), "' to '", name, "', which has shape ",
                        tensor.sizes(), "; make the rule narrower");
      specs[i] = std::move(spec);
    }
  }
  return specs;
}

PartitionSpec auto_partition_spec(at::IntArrayRef sizes, const Mesh& mesh) {
  PartitionSpec spec;
  const int64_t count = mesh.size(Axis::fsdp);
  if (count == 1 || c10::multiply_integers(sizes) < kFewestSharded) return spec;
  for (const int64_t size : sizes) {
    spec.dims.emplace_back();
    if (size < count) continue;
    spec.dims.back() = {Axis::fsdp};
    return spec;
  }
  return {};
}

Box Box::of(const std::string& name, at::IntArrayRef whole, const PartitionSpec& spec,
            const Mesh& mesh, int64_t rank) {
  TORCH_CHECK_VALUE(spec.dims.size() <= whole.size(), "the spec '", spec.text(),
                    "' has more dimensions than ", name, ", of shape ", whole);
  Box box{std::vector<int64_t>(whole.size()), whole.vec()};
  for (size_t dim = 0; dim < spec.dims.size(); ++dim) {
    for (const Axis axis : spec.dims[dim]) {
      const int64_t count = mesh.size(axis);
      const bool may_be_uneven = axis == Axis::dp || axis == Axis::fsdp;
      TORCH_CHECK_VALUE(may_be_uneven || box.sizes[dim] % count == 0, "the spec '", spec.text(),
                        "' cannot divide ", name, ", of shape ", whole, ": dimension ", dim,
                        " does not split evenly over the ", count, " ranks of '", name_of(axis),
                        "'; change the rule or the mesh");
      const auto [start, length] = shard_range(box.sizes[dim], count, mesh.index({axis}, rank));
      box.offsets[dim] += start;
      box.sizes[dim] = length;
    }
  }
  return box;
}

at::Tensor Box::within(const at::Tensor& whole) const {
  at::Tensor view = whole;
  for (int64_t dim = 0; dim < whole.dim(); ++dim) {
    if (sizes[dim] != whole.size(dim)) view = view.narrow(dim, offsets[dim], sizes[dim]);
  }
  return view;
}

Tree shard(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh) {
  return map_with_specs(tree, specs, [&](const at::Tensor& tensor, const PartitionSpec& spec) {
    return Box::of("a tensor", tensor.sizes(), spec, mesh, rank()).within(tensor).clone();
  });
}

Tree gather(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh) {
  const AllGatherObject all_gather_object = [](const State& mine) {
    return all_gather_state(everyone(), mine, "gather()");
  };
  return map_with_specs(tree, specs, [&](const at::Tensor& tensor, const PartitionSpec& spec) {
    return gather_tensor(tensor, spec, mesh, rank(), all_gather_object).to(tensor.device());
  });
}

at::Tensor gather_tensor(const at::Tensor& shard, const PartitionSpec& spec, const Mesh& mesh,
                         int64_t rank, const AllGatherObject& all_gather_object) {
  TORCH_CHECK_VALUE(std::ssize(spec.dims) <= shard.dim(), "the spec '", spec.text(),
                    "' has more dimensions than a tensor of shape ", shard.sizes());
  if (mesh.size(spec.axes()) == 1) return shard;
  const std::vector<State> all = all_gather_object(shard);
  std::vector<at::Tensor> shards;
  for (const int64_t peer : mesh.peers(spec.axes(), rank)) shards.push_back(all[peer].tensor());
  // The shards of the last dimension are neighbours, so that is joined first.
  for (int64_t dim = std::ssize(spec.dims) - 1; dim >= 0; --dim) {
    const auto count = static_cast<size_t>(mesh.size(spec.dims[dim]));
    std::vector<at::Tensor> joined;
    for (size_t first = 0; first < shards.size(); first += count) {
      joined.push_back(at::cat(at::TensorList(shards).slice(first, count), dim));
    }
    shards = std::move(joined);
  }
  return shards.front();
}

}  // namespace stoker::distributed
