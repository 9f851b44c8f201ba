// How ranks come together, check each other and split the model.

#include <c10/core/GradMode.h>

#include "stoker/distributed/parallel.h"
#include "stoker/optim/averages.h"
#include "stoker/optim/saved.h"

namespace stoker::distributed {
namespace {

NamedTensors weights_and_buffers(const Model& model) {
  NamedTensors all = model.parameters();
  for (auto& named : model.buffers()) all.push_back(std::move(named));
  return all;
}

std::string description_of(const memory::TrainState& subject, const Parallel::Options& options) {
  std::ostringstream text;
  text << options.settings << "the mesh " << options.mesh.text() << "\nthe optimizer "
       << subject.optimizer->name() << '\n'
       << (subject.ema ? "an EMA\n" : "no EMA\n");
  for (const auto& [name, tensor] : weights_and_buffers(*subject.model)) {
    text << '\'' << name << "' of shape " << tensor.sizes() << " in " << tensor.scalar_type()
         << (tensor.requires_grad() ? ", trainable\n" : "\n");
  }
  for (const std::string& name : optim::parameter_names(*subject.optimizer, *subject.model)) {
    text << '\'' << name << "' in its optimizer\n";
  }
  return text.str();
}

void check_can_split(const memory::TrainState& subject, const Placement& placement) {
  if (placement.splits().empty()) return;
  const std::string name = subject.optimizer->name();
  TORCH_CHECK_VALUE(!subject.optimizer->state_dict().find("opaque"), "the state of ", name,
                    " cannot be saved in shards; use AdamW, SGD or RMSprop, or a mesh that has "
                    "only 'dp'");
  for (const optim::ParamState& slot :
       subject.param_states().value_or(std::vector<optim::ParamState>())) {
    TORCH_CHECK_VALUE(
        !placement.find(slot.parameter) || (slot.is_elementwise() && !slot.packs_state()), name,
        slot.packs_state() ? " keeps 8-bit state in blocks" : " needs each whole matrix",
        ", so it cannot step weights that are split over ranks; use another optimizer, or a mesh "
        "that has only 'dp'");
  }
}

Placement checked_placement(Coordinator& coordinator, const memory::TrainState& subject,
                            const Parallel::Options& options) {
  coordinator.check_alike(description_of(subject, options));
  Placement placement(*subject.model, options.mesh, options.rules, coordinator.rank());
  check_can_split(subject, placement);
  return placement;
}

}  // namespace

Parallel::Parallel(memory::TrainState subject, const Options& options)
    : subject_(std::move(subject)),
      coordinator_(options.timeout,
                   [this](Negotiator::Item item, double value) { serve(item, value); }),
      device_mesh_(coordinator_.session(), options.mesh, subject_.device),
      placement_(checked_placement(coordinator_, subject_, options)),
      buckets_(device_mesh_, placement_, options.is_frugal),
      rng_(coordinator_, device_mesh_, subject_.device, subject_.host) {
  if (options.mesh.size(Axis::dp) < options.mesh.ranks()) {
    mode_.emplace(device_mesh_, placement_, [this](Negotiator::Item item) {
      coordinator_.request(item, item.kind == Negotiator::Kind::gather
                                     ? "gathering a block's weights"
                                     : "summing a block's gradients");
    });
  }
  copy_from_first_rank();
  split_state();
  coordinator_.barrier("making the Accelerator");
}

void Parallel::copy_from_first_rank() {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> tensors = subject_.optimizer->parameters();
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const NamedTensors& more :
       {weights_and_buffers(*subject_.model),
        subject_.ema ? subject_.ema->averages().tensors() : NamedTensors()}) {
    for (const auto& named : more) tensors.push_back(named.second);
  }
  for (const at::Tensor& tensor : tensors) {
    if (!memory::is_ordinary(tensor) || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const at::Tensor dense = tensor.variable_data().cpu().contiguous();
    coordinator_.everyone().broadcast(dense, 0, "sharing rank 0's weights");
    if (!dense.is_alias_of(tensor) && !dense.equal(tensor.cpu())) tensor.copy_(dense);
  }
}

void Parallel::split_state() {
  if (placement_.splits().empty()) return;
  const State state = optim::saved(subject_.optimizer, subject_.model).save();
  for (const auto& [name, own] : state["state"].dict()) {
    for (const auto& named : own.named_tensors()) placement_.split_alike({{name, named.second}});
  }
  if (subject_.ema) placement_.split_alike(subject_.ema->averages().tensors());
  placement_.split_weights();
}

}  // namespace stoker::distributed
