#include "stoker/distributed/comm/negotiator.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "stoker/io/checksum.h"

namespace stoker::distributed {
namespace {

struct Request {
  Negotiator::Item item;
  double value;
};

}  // namespace

void Negotiator::request(Item wanted, double value, const char* doing,
                         c10::function_ref<void(Item, double)> serve) {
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
    serve(first.item, largest);
    if (first.item == wanted) return;
  }
}

Negotiator::Item Negotiator::barrier(const char* name) { return {Kind::barrier, io::crc32c(name)}; }

}  // namespace stoker::distributed
