#include <pybind11/chrono.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "bindings.h"
#include "stoker/distributed/comm/world.h"
#include "stoker/distributed/experts.h"
#include "stoker/distributed/mesh.h"

namespace stoker::python {
namespace {

using namespace distributed;
using Texts = std::vector<std::string>;

template <class Parsed>
std::vector<Parsed> parsed(const Texts& texts) {
  std::vector<Parsed> all;
  std::ranges::transform(texts, std::back_inserter(all), &Parsed::parse);
  return all;
}

void bind_mesh(py::module_& module) {
  py::class_<Mesh>(module, "Mesh", "Ranks laid out along axes, the last of which varies fastest.")
      .def_property_readonly("shape",
                             [](const Mesh& mesh) {
                               py::dict shape;
                               for (const auto& [axis, size] : mesh.axes()) {
                                 shape[py::cast(name_of(axis))] = size;
                               }
                               return shape;
                             })
      .def_property_readonly("size", &Mesh::ranks)
      .def("index", guarded([](const Mesh& mesh, std::string_view axis) {
             return mesh.index({axis_named(axis)}, rank());
           }),
           "This rank's place along the axis.")
      .def("__str__", &Mesh::text)
      .def("__repr__", [](const Mesh& mesh) { return "Mesh('" + mesh.text() + "')"; })
      .attr("__module__") = "stoker.distributed";
  module.def("create_mesh", guarded(&create_mesh));
  module.def("parse_mesh",
             guarded([](const std::string& text) { return Mesh::parse(text, world_size()); }));
}

void bind_partitions(py::module_& module) {
  module.def("checked_spec",
             guarded([](std::string_view text) { return PartitionSpec::parse(text).text(); }));
  module.def(
      "match_partition_rules", guarded([](const Texts& rules, const NamedTensors& tensors) {
        std::vector<std::optional<std::string>> texts;
        for (const auto& spec : match_partition_rules(parsed<PartitionRule>(rules), tensors)) {
          texts.push_back(spec ? std::optional(spec->text()) : std::nullopt);
        }
        return texts;
      }));
  module.def("auto_partition_spec", [](const std::vector<int64_t>& sizes, const Mesh& mesh) {
    return auto_partition_spec(sizes, mesh).text();
  });
  module.def("llama_rules", &llama_rules);
  for (const auto& [name, move] : {std::pair("shard", &shard), {"gather", &gather}}) {
    module.def(name,
               unlocked([move = move](const Tree& tree, const Texts& specs, const Mesh& mesh) {
                 return move(tree, parsed<PartitionSpec>(specs), mesh);
               }));
  }
}

void use_python_backend(at::Device device, const py::function& make) {
  // It is never let go of, since the registry outlives Python.
  use_backend(device.type(), [make = make.inc_ref()](const c10::intrusive_ptr<c10d::Store>& store,
                                                     int rank, int size, Timeout timeout) {
    const py::gil_scoped_acquire gil;
    return make(store, rank, size, timeout).cast<c10::intrusive_ptr<c10d::Backend>>();
  });
}

/// The parameters in each of DDP's buckets. torch's own binding would allocate them all again.
std::vector<std::vector<at::Tensor>> buckets_of(const c10d::Reducer& reducer) {
  std::vector<std::vector<at::Tensor>> parameters;
  for (const c10d::GradBucket& bucket : reducer.get_grad_buckets(/*return_zero_tensors=*/false)) {
    parameters.push_back(bucket.getParameters());
  }
  return parameters;
}

}  // namespace

void bind_distributed(py::module_& module) {
  bind_mesh(module);
  bind_partitions(module);
  module.def("shard_sequence", guarded(&shard_sequence));
  module.def("new_experts", guarded(&new_experts));
  module.def("mix_experts",
             unlocked([](const at::Tensor& input, const at::Tensor& router, const at::Tensor& up,
                         const at::Tensor& down, int64_t top_k) {
               const Mixed mixed = mix_experts(input, router, up, down, top_k);
               return std::pair(mixed.output, mixed.balance_loss);
             }));
  module.def("is_launched", guarded(&is_launched));
  module.def("local_rank", guarded(&local_rank));
  module.def("use_store", &use_store);
  module.def("forget_store", &forget_store);
  module.def("use_backend", &use_python_backend);
  module.def("buckets_of", guarded(&buckets_of));
  module.def("will_rebuild_buckets", &c10d::Reducer::should_rebuild_buckets);
  module.def("set_buckets", guarded(&c10d::Reducer::initialize_buckets));
}

}  // namespace stoker::python
