#include "stoker/distributed/comm/coordinator.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <sstream>

#include "stoker/distributed/comm/process_group.h"
#include "stoker/io/checksum.h"

namespace stoker::distributed {
namespace {

struct Request {
  Coordinator::Item item;
  double value;
};

}  // namespace

Coordinator::Coordinator(Timeout timeout, Serve serve)
    : session_(std::make_shared<Session>(timeout)),
      everyone_(session_, "everyone", session_->all_ranks(), at::kCPU),
      serve_(std::move(serve)) {
  const auto group =
      std::make_shared<ProcessGroup>(session_, "writers", session_->all_ranks(), at::kCPU);
  writers_ = {rank(), session_->size(), [group](const std::string& mine) {
                return group->all_gather_object(mine, "writing a checkpoint");
              }};
}

double Coordinator::request(Item wanted, const char* doing, double value) {
  const at::Tensor mine = at::empty({sizeof(Request)}, at::kByte);
  *static_cast<Request*>(mine.mutable_data_ptr()) = {wanted, value};
  while (true) {
    const at::Tensor all = everyone_.all_gather(mine, doing)();
    const std::span requests(static_cast<const Request*>(all.const_data_ptr()), everyone_.size());
    const auto [first, last] = std::ranges::minmax(requests, {}, &Request::item);
    if (first.item.kind == Kind::barrier && first.item != last.item) {
      const std::vector<std::string> places = everyone_.all_gather_object(doing, doing);
      const auto other =
          std::ranges::find_if(places, [&](auto& place) { return place != places[0]; });
      C10_THROW_ERROR(
          DistError,
          c10::str("the ranks are out of step: rank 0 is at ", places[0], ", and rank ",
                   other - places.begin(), " at ", *other,
                   "; every rank must make these calls, in the same order. In a loop over batches "
                   "that do not divide among the ranks, some have no last turn"));
    }
    double largest = first.value;
    for (const Request& other : requests) {
      if (other.item == first.item) largest = std::max(largest, other.value);
    }
    if (first.item.kind != Kind::barrier) serve_(first.item, largest);
    if (first.item == wanted) return largest;
  }
}

double Coordinator::barrier(const char* name, double value) {
  return request({Kind::barrier, io::crc32c(name)}, name, value);
}

std::vector<State> Coordinator::all_gather_object(const char* name, const State& mine) {
  barrier(name);
  return all_gather_now(name, mine);
}

std::vector<State> Coordinator::all_gather_now(const char* name, const State& mine) {
  return all_gather_state(everyone_, mine, name);
}

checkpoint::RankGroup Coordinator::ranks(const char* name) {
  return {rank(), session_->size(), [this, name](const std::string& mine) {
            barrier(name);
            return everyone_.all_gather_object(mine, name);
          }};
}

void Coordinator::check_alike(const std::string& description) {
  const std::vector<std::string> all =
      everyone_.all_gather_object(description, "comparing the ranks");
  for (size_t other = 1; other < all.size(); ++other) {
    if (all[other] == all[0]) continue;
    std::array<std::istringstream, 2> texts{std::istringstream(all[0]),
                                            std::istringstream(all[other])};
    std::array<std::string, 2> lines;
    while (lines[0] == lines[1]) {
      for (const int i : {0, 1}) {
        if (!std::getline(texts[i], lines[i])) lines[i] = c10::str("no more (", i, ")");
      }
    }
    TORCH_CHECK_VALUE(false, "the ranks differ: rank 0 has ", texts[0] ? lines[0] : "nothing",
                      " where rank ", other, " has ", texts[1] ? lines[1] : "nothing",
                      "; every rank must build the same model, optimizer and config");
  }
}

}  // namespace stoker::distributed
