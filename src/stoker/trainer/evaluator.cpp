#include "stoker/trainer/evaluator.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "stoker/core/random.h"
#include "stoker/trainer/means.h"
#include "stoker/trainer/signals.h"

namespace stoker::trainer {

void Evaluator::for_each_batch(const BatchesRef& loader, Purpose purpose,
                               c10::function_ref<void(const Tree&)> use) {
  TORCH_CHECK_VALUE(loader, "there is no loader to go through; pass one");
  const engine::Context& context = engine_.context;
  if (loader == engine_.cursor.batches()) engine_.cursor.suspend();
  data::Cursor cursor(Batches::kNoEpoch);
  cursor.attach(loader, engine::loader_settings(context, *engine_.strategy));
  const auto go_through = [&] {
    const auto restore_modes =
        c10::make_scope_exit(context.model->switch_mode(purpose == Purpose::statistics));
    while (const std::optional<Tree> batch =
               purpose == Purpose::validation ? engine_.epochs.next_of(cursor) : cursor.next()) {
      context.host().check_interrupt();
      // Several ranks stop only when all have agreed to.
      if (is_fitting_ && engine_.strategy->world_size() == 1) StopSignals::throw_if_noted();
      const c10::NoGradGuard no_grad;
      const engine::Scope tuned(engine_);
      use(context.prepare(*batch));
    }
    if (!is_fitting_) loader->release_workers();
  };
  const Stateful own{[&] { return loader->generators(); },
                     [&](const State& state) { loader->set_generators(state); }};
  engine_.strategy->seed_ranks();  // Or that would be undone with the rest.
  run_and_restore(context.generators(), [&] { run_and_restore(own, go_through); });
}

Tree Evaluator::counted_test_step(const Tree& batch) {
  const engine::DefaultCount otherwise(batch);
  Tree::Dict step = as_step(trainer_.test_step(batch));
  if (std::ranges::count(step, "count", &Tree::Dict::value_type::first) > 0) return step;
  if (!batch.find("labels")) guessed_counts_.note(batch);
  step.emplace_back("count", otherwise.value());
  return step;
}

Metrics Evaluator::validate(const BatchesRef& loader) {
  constexpr const char* kEnd = "the end of validation";
  Means own;
  const Forward test = [this](const Tree& batch) { return counted_test_step(batch); };
  const auto add = [&](const Tree& /*piece*/, const Tree& step) {
    const Tree* loss = step.find("loss");
    TORCH_CHECK_VALUE(!loss || loss->as<double>() || loss->tensor().numel() == 1,
                      "the validation loss must be one number, but is ", loss->describe(),
                      "; reduce it, or pass a loss_fn");
    own.add(step, engine::count_from(step["count"]));
  };
  Means of_all;
  Metrics of_whole_set;
  weights_.with_all([&] {
    for_each_batch(loader, Purpose::validation, [&](const Tree& batch) {
      engine_.executor->evaluate_in_pieces(batch, test, add);
    });
    // A rank that is out of batches still serves its shards of these weights to the others.
    for (const State& sums : engine_.strategy->all_gather_object(kEnd, own.state_dict())) {
      of_all.add_sums(sums);
    }
    run_and_restore(engine_.context.generators(), [&] { of_whole_set = trainer_.test_end(); });
  });
  Metrics values = of_all.values("val_");
  // The first rank's, so that all decide alike.
  const State mine = State::Dict(of_whole_set.begin(), of_whole_set.end());
  const State agreed = engine_.strategy->all_gather_object(kEnd, mine).front();
  for (const auto& [name, value] : agreed.dict()) {
    merge_metrics(values, {{name.starts_with("val_") ? name : "val_" + name, value.number()}});
  }
  TORCH_CHECK_VALUE(!values.empty(),
                    "validation gave no values: its loader is empty or used up, or its steps have "
                    "no loss; pass a loader that can be gone through again");
  return values;
}

std::vector<Tree> Evaluator::inference(const BatchesRef& loader) {
  std::vector<Tree> outputs;
  const Forward predict = [this](const Tree& batch) {
    return trainer_.predict_step(batch).map(
        [&](const at::Tensor& leaf) { return engine_.context.as_output(leaf).cpu(); });
  };
  weights_.with_optimizers([&] {
    for_each_batch(loader, Purpose::inference, [&](const Tree& batch) {
      outputs.push_back(engine_.executor->evaluate(batch, predict));
    });
  });
  return outputs;
}

void Evaluator::finalize(SWA& swa, const BatchesRef& loader) {
  const Forward forward = [this](const Tree& batch) { return trainer_.train_step(batch); };
  swa.finalize_with([&](c10::function_ref<void(const Tree&)> announce) {
    for_each_batch(loader, Purpose::statistics, [&](const Tree& batch) {
      announce(batch);
      engine_.executor->evaluate(batch, forward);
    });
  });
  weights_.set_final(true);
}

}  // namespace stoker::trainer
