#include "stoker/data/draw_log.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "stoker/kernels/job.h"
#include "stoker/kernels/twister.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::data {
namespace {

constexpr int kWords = at::MERSENNE_STATE_N;
constexpr int64_t kEntryColumns = 5;
/// 20 billion numbers between two reads. Dropout takes two for each element.
constexpr int64_t kMostTwists = int64_t{1} << 25;

/// Tells one set of words from any other that the generator will come to.
int64_t mark_of(const std::array<uint32_t, kWords>& words) {
  return std::bit_cast<int64_t>(std::array{words[1], words[2]});
}

at::mt19937 engine_with(at::mt19937 engine, const Twister& twister) {
  at::mt19937_data_pod data = engine.data();
  data.state_ = twister.words;
  data.next_ = static_cast<uint32_t>(twister.used);
  data.left_ = kWords + 1 - static_cast<int>(twister.used);
  engine.set_data(data);
  return engine;
}

}  // namespace

Twister Twister::of(const at::Generator& generator) {
  auto* const own = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(own->mutex_);
  const at::mt19937_data_pod data = own->engine().data();
  return {data.state_,
          kWords + 1 - data.left_,
          {own->next_double_normal_sample(), own->next_float_normal_sample()}};
}

void Twister::put_in(const at::Generator& generator) const {
  auto* const own = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(own->mutex_);
  own->set_engine(engine_with(own->engine(), *this));
  own->set_next_double_normal_sample(normals[0]);
  own->set_next_float_normal_sample(std::optional<float>(normals[1]));
}

struct DrawLog::Entry {
  int64_t read;
  int64_t mark;
  int64_t used;
  std::array<double, 2> normals;  ///< NaN for none.
};

DrawLog::DrawLog(const State& state) {
  static_assert(sizeof(Entry) == kEntryColumns * sizeof(int64_t));
  if (state.is_none()) return;
  const at::Tensor& entries = state.tensor();
  TORCH_CHECK_VALUE(
      entries.scalar_type() == at::kLong && entries.dim() == 2 && entries.size(1) == kEntryColumns,
      "the loader's log of draws is damaged: it is ", state.describe());
  entries_ = entries.cpu().contiguous();  // With no room, so that it is never written to.
  count_ = entries.size(0);
}

void DrawLog::note(int64_t read, const Twister& before, const Twister& after) {
  if (before == after || std::exchange(left_, after) == before || count_ >= kMostEntries) return;
  if (!entries_.defined() || count_ == entries_.size(0)) {
    const at::Tensor larger = at::empty({2 * count_ + 16, kEntryColumns}, at::kLong);
    if (count_ > 0) larger.narrow(0, 0, count_).copy_(entries_);
    entries_ = larger;
  }
  static_cast<Entry*>(entries_.mutable_data_ptr())[count_++] = {
      read,
      mark_of(before.words),
      before.used,
      {before.normals[0].value_or(NAN), before.normals[1].value_or(NAN)}};
}

const DrawLog::Entry* DrawLog::find(int64_t read) const {
  if (count_ == 0) return nullptr;
  const std::span entries(static_cast<const Entry*>(entries_.const_data_ptr()), count_);
  const auto found = std::ranges::lower_bound(entries, read, {}, &Entry::read);
  return found != entries.end() && found->read == read ? &*found : nullptr;
}

bool DrawLog::has(int64_t read) const { return find(read) != nullptr; }

Twister DrawLog::recall(int64_t read, const Twister& twister) {
  const Entry* const entry = find(read);
  if (!entry) return twister;
  TORCH_CHECK_VALUE(entry->used >= 0 && entry->used <= kWords,
                    "the loader's log of draws is damaged: it has the position ", entry->used);
  const auto kept = [](double normal) {
    return std::isnan(normal) ? std::nullopt : std::optional(normal);
  };
  Twister moved{twister.words, entry->used, {kept(entry->normals[0]), kept(entry->normals[1])}};
  bool is_found = false;
  kernels::run(runtime::fastest_isa(),
               kernels::FindState{&moved.words, std::bit_cast<std::array<uint32_t, 2>>(entry->mark),
                                  kMostTwists, &is_found});
  if (is_found) return moved;
  *this = {};
  return twister;
}

State DrawLog::state_dict() const { return count_ > 0 ? entries_.narrow(0, 0, count_) : State(); }

}  // namespace stoker::data
