#include "stoker/distributed/comm/coordinator.h"

#include <sstream>

#include "stoker/distributed/comm/messages.h"

namespace stoker::distributed {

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

void Coordinator::request(Negotiator::Item item, const char* doing, double value) {
  negotiator_.request(item, value, doing, serve_);
}

double Coordinator::barrier(const char* name, double value) {
  negotiator_.request(
      Negotiator::barrier(name), value, name, [&](Negotiator::Item item, double largest) {
        item.kind == Negotiator::Kind::barrier ? void(value = largest) : serve_(item, largest);
      });
  return value;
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
