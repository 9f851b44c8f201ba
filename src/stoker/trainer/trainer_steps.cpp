// What a Trainer does with one batch, and with a loader that it does not train on.

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "stoker/core/random.h"
#include "stoker/trainer/trainer.h"

namespace stoker {

using trainer::as_step;

Tree Trainer::predict_step(const Tree& batch) {
  return task_.forward_fn ? task_.forward_fn(batch) : test_step(batch);
}

Tree Trainer::train_step(const Tree& batch) {
  TORCH_CHECK_VALUE(task_.forward_fn,
                    "the Trainer has no forward_fn; give one, or override train_step");
  const Tree output = task_.forward_fn(batch);
  return as_step(task_.loss_fn ? task_.loss_fn(output, batch) : output);
}

Tree Trainer::test_step(const Tree& batch) {
  const Tree output = task_.forward_fn ? task_.forward_fn(batch) : train_step(batch);
  const Tree::Dict loss = as_step(task_.loss_fn ? task_.loss_fn(output, batch) : output);
  if (!task_.metric_fn) return loss;
  const dispatch::Autocast exact(accelerator_->device().type(), std::nullopt);
  const Tree metrics =
      task_.metric_fn(output.map([&](const at::Tensor& leaf) { return as_output(leaf); }), batch);
  TORCH_CHECK_TYPE(metrics.as<Tree::Dict>(), "metric_fn must give a dict, but gave ",
                   metrics.describe());
  Tree::Dict step = *metrics.as<Tree::Dict>();
  for (auto& [name, value] : step) {
    const auto* tensor = value.as<at::Tensor>();
    TORCH_CHECK_TYPE(tensor ? tensor->numel() == 1 : value.as<double>() != nullptr, "metric_fn's '",
                     name, "' must be one number, but is ", value.describe(), "; take its mean");
    if (tensor) value = tensor->squeeze();
  }
  for (const auto& entry : loss) {
    if (!metrics.find(entry.first)) step.push_back(entry);
  }
  return step;
}

Tree Trainer::run_batch(const Tree& batch) {
  accelerator_->step(batch, [this](const Tree& prepared) { return train_step(prepared); });
  return as_step(accelerator_->last_output());
}

void Trainer::for_each_batch(const BatchesRef& loader, c10::function_ref<void(const Tree&)> use,
                             bool training, bool shares_out) {
  TORCH_CHECK_VALUE(loader, "there is no loader to go through; pass one");
  if (loader == accelerator_->cursor().batches()) accelerator_->cursor().suspend();
  data::Cursor cursor(Batches::kNoEpoch);
  cursor.attach(loader, accelerator_->data_settings());
  const auto go_through = [&] {
    const auto restore_modes = c10::make_scope_exit(accelerator_->model().switch_mode(training));
    while (const std::optional<Tree> batch =
               shares_out ? accelerator_->next_of(cursor) : cursor.next()) {
      accelerator_->attachments().host->check_interrupt();
      if (is_running_ && accelerator_->world_size() == 1) trainer::StopSignals::throw_if_noted();
      const c10::NoGradGuard no_grad;
      const auto tuned = accelerator_->scope();
      use(accelerator_->prepare(*batch));
    }
    if (!is_running_) loader->release_workers();
  };
  const Stateful own{[&] { return loader->generators(); },
                     [&](const State& state) { loader->set_generators(state); }};
  accelerator_->part_streams();  // Or that would be undone with the rest.
  run_and_restore(global_generators(), [&] { run_and_restore(own, go_through); });
}

Stateful Trainer::global_generators() const {
  return stoker::global_generators(accelerator_->device(), accelerator_->attachments().host);
}

Metrics Trainer::validate(const BatchesRef& loader) {
  trainer::Means means;
  const Forward test = [this](const Tree& batch) -> Tree {
    const DefaultCount otherwise(batch);
    Tree::Dict step = as_step(test_step(batch));
    if (std::ranges::count(step, "count", &Tree::Dict::value_type::first) > 0) return step;
    if (!batch.find("labels")) guessed_counts_.note(batch);
    step.emplace_back("count", otherwise.value());
    return step;
  };
  const auto add = [&](const Tree& /*piece*/, const Tree& step) {
    const Tree* loss = step.find("loss");
    TORCH_CHECK_VALUE(!loss || loss->as<double>() || loss->tensor().numel() == 1,
                      "the validation loss must be one number, but is ", loss->describe(),
                      "; reduce it, or pass a loss_fn");
    means.add(step, count_from(step["count"]));
  };
  trainer::Means of_all;
  Metrics of_whole_set;
  evaluated_.with_all([&] {
    for_each_batch(
        loader, [&](const Tree& batch) { accelerator_->evaluate_in_pieces(batch, test, add); },
        /*training=*/false, /*shares_out=*/true);
    // A rank that is out of batches still serves its shards of these weights to the others.
    for (const State& sums :
         accelerator_->all_gather_object("the end of validation", means.state_dict())) {
      of_all.add_sums(sums);
    }
    run_and_restore(global_generators(), [&] { of_whole_set = test_end(); });
  });
  Metrics values = of_all.values("val_");
  // The first rank's, so that all decide alike.
  const State own = State::Dict(of_whole_set.begin(), of_whole_set.end());
  const State agreed = accelerator_->all_gather_object("the end of validation", own).front();
  for (const auto& [name, value] : agreed.dict()) {
    merge_metrics(values, {{name.starts_with("val_") ? name : "val_" + name, value.number()}});
  }
  TORCH_CHECK_VALUE(!values.empty(),
                    "validation gave no values: its loader is empty or used up, or its steps have "
                    "no loss; pass a loader that can be gone through again");
  return values;
}

std::vector<Tree> Trainer::inference(const BatchesRef& loader) {
  std::vector<Tree> outputs;
  const Forward predict = [this](const Tree& batch) {
    return predict_step(batch).map([&](const at::Tensor& leaf) { return as_output(leaf).cpu(); });
  };
  evaluated_.with_optimizers([&] {
    for_each_batch(loader, [&](const Tree& batch) {
      outputs.push_back(accelerator_->evaluate_whole(batch, predict));
    });
  });
  return outputs;
}

at::Tensor Trainer::as_output(const at::Tensor& tensor) const {
  const Precision& precision = accelerator_->precision();
  return precision.output ? precision.cast_output(tensor) : widened(tensor);
}

State Trainer::validated_weights() {
  State weights;
  evaluated_.with_all([&] { weights = accelerator_->full_state_dict(); });
  return weights;
}

}  // namespace stoker
