#include "stoker/checkpoint/shards.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/core/errors.h"
#include "stoker/core/tensors.h"

namespace stoker::checkpoint {
namespace {

constexpr const char* kShard = "$shard";
constexpr const char* kStub = "$shards";

State list_of(const std::vector<int64_t>& numbers) {
  return State::List(numbers.begin(), numbers.end());
}

std::vector<int64_t> counts_in(const State& state) {
  std::vector<int64_t> counts;
  for (const State& count : state.list()) counts.push_back(count.count());
  return counts;
}

/// Replaces each dict that has the key.
State replaced(const State& state, const char* key, c10::function_ref<State(const State&)> change) {
  if (const auto* list = state.as<State::List>()) {
    State::List entries;
    for (const State& entry : *list) entries.push_back(replaced(entry, key, change));
    return entries;
  }
  const auto* dict = state.as<State::Dict>();
  if (!dict) return state;
  if (state.find(key)) return change(state);
  State::Dict entries;
  for (const auto& [name, entry] : *dict) entries.emplace_back(name, replaced(entry, key, change));
  return entries;
}

/// Where a shard lies in its tensor.
struct Extent {
  std::vector<int64_t> offsets;
  at::IntArrayRef sizes;

  bool overlaps(const Extent& other) const {
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t end =
          std::min(offsets[dim] + sizes[dim], other.offsets[dim] + other.sizes[dim]);
      if (end <= std::max(offsets[dim], other.offsets[dim])) return false;
    }
    return true;
  }
};

/// Shards that have as many elements as the tensor, lie inside it and do not overlap, fill it.
at::Tensor joined(const std::vector<int64_t>& sizes, const std::vector<State>& pieces) {
  uint64_t numel = 1;
  uint64_t filled = 0;
  for (const State& piece : pieces) filled += piece["values"].tensor().numel();
  TORCH_CHECK_VALUE(!c10::safe_multiplies_u64(sizes, &numel) && numel == filled && filled > 0,
                    "the shards of a tensor of shape ", at::IntArrayRef(sizes), " have ", filled,
                    " elements");
  const at::Tensor whole = at::empty(sizes, pieces.front()["values"].tensor().scalar_type());
  std::vector<Extent> taken;
  for (const State& piece : pieces) {
    const at::Tensor& values = piece["values"].tensor();
    const std::vector<int64_t> offsets = counts_in(piece["offsets"]);
    at::Tensor place = whole;
    bool fits = values.dim() == whole.dim() && std::ssize(offsets) == whole.dim();
    for (int64_t dim = 0; fits && dim < whole.dim(); ++dim) {
      fits = offsets[dim] <= sizes[dim] - values.size(dim);
      if (fits) place = place.narrow(dim, offsets[dim], values.size(dim));
    }
    TORCH_CHECK_VALUE(fits, "a shard of shape ", values.sizes(), " lies outside its tensor");
    TORCH_CHECK_VALUE(values.layout() == at::kStrided && values.dtype() == whole.dtype(),
                      "the shards of one tensor are not all dense and of one type");
    const Extent extent{offsets, values.sizes()};
    TORCH_CHECK_VALUE(
        std::ranges::none_of(taken, [&](const Extent& b) { return b.overlaps(extent); }),
        "the shard at ", at::IntArrayRef(offsets), " overlaps another");
    taken.push_back(extent);
    place.copy_(values);
  }
  return whole;
}

}  // namespace

void RankGroup::together(c10::function_ref<void()> work) const {
  if (size == 1) return work();
  try {
    work();
  } catch (const std::exception& error) {
    all_gather_object(c10::str("on rank ", rank, ": ", message_of(error)));
    throw;
  }
  for (const std::string& failure : all_gather_object(""))
    TORCH_CHECK_VALUE(failure.empty(), failure);
}

std::optional<Shard> Shard::in(const State& state) {
  if (!state.as<State::Dict>() || !state.find(kShard)) return std::nullopt;
  return Shard{state[kShard].tensor(), counts_in(state["offsets"]), counts_in(state["whole"]),
               state["is_first_copy"].flag()};
}

State Shard::state() const {
  return State::Dict{{kShard, values},
                     {"offsets", list_of(offsets)},
                     {"whole", list_of(whole)},
                     {"is_first_copy", is_first_copy}};
}

WithoutShards::WithoutShards(const State& part, bool looks) : rest(part) {
  if (!looks) return;
  std::unordered_map<std::string, int64_t> numbers;  // A tied tensor has one.
  rest = replaced(part, kShard, [&](const State& entry) {
    const Shard shard = Shard::in(entry).value_or(Shard());
    const auto [found, is_new] = numbers.try_emplace(identity_of(shard.values), numbers.size());
    if (is_new && shard.is_first_copy) {
      own.emplace_back(std::to_string(found->second),
                       State::Dict{{"values", shard.values}, {"offsets", list_of(shard.offsets)}});
    }
    return State::Dict{{kStub, found->second}, {"whole", list_of(shard.whole)}};
  });
  has_shards = !numbers.empty();
}

State with_whole_tensors(const State& rest, std::vector<State> of_each_rank) {
  std::unordered_map<std::string, std::vector<State>> pieces;
  for (State& own : of_each_rank) {
    for (const auto& [number, piece] : own.dict()) pieces[number].push_back(piece);
    own = {};
  }
  std::unordered_map<std::string, at::Tensor> wholes;
  return replaced(rest, kStub, [&](const State& stub) {
    const std::string number = std::to_string(stub[kStub].count());
    at::Tensor& whole = wholes[number];
    if (!whole.defined())
      whole = joined(counts_in(stub["whole"]), std::exchange(pieces[number], {}));
    return whole;
  });
}

}  // namespace stoker::checkpoint
