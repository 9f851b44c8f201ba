#include "bindings.h"

namespace stoker::python {
namespace {

template <class Kind>
py::dict by_name(const std::map<Kind, double>& amounts) {
  py::dict named;
  for (const auto& [kind, amount] : amounts) named[py::cast(profile::name_of(kind))] = amount;
  return named;
}

}  // namespace

py::tuple from_report(const Report& report) {
  const profile::Timing& timing = report.timing;
  py::dict features;
  py::dict ops;
  py::dict torch_ops;
  for (const auto& [name, state] : report.features) features[py::cast(name)] = state;
  for (const auto& use : report.ops) {
    ops[py::cast(use.op)] = py::make_tuple(use.taken, use.declined, use.reason);
  }
  for (const auto& time : timing.sample.torch_ops) {
    torch_ops[py::cast(time.op)] = py::make_tuple(time.seconds, time.calls, time.reason);
  }
  py::dict facts;
  facts["features"] = features;
  facts["ops"] = ops;
  facts["steps"] = timing.steps;
  facts["phases"] = by_name(timing.phases);
  facts["step_seconds"] = timing.sample.seconds;
  facts["kernel_seconds"] = timing.sample.kernel_seconds;
  facts["torch_ops"] = torch_ops;
  facts["work"] = by_name(timing.work);
  return py::make_tuple(report.text(), facts);
}

}  // namespace stoker::python
