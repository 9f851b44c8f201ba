#include "stoker/engine/assembly.h"

#include <algorithm>

#include "stoker/distributed/mesh_strategy.h"
#include "stoker/engine/budget_executor.h"
#include "stoker/engine/epoch_iterator.h"
#include "stoker/optim/averages.h"
#include "stoker/optim/optimizer.h"
#include "stoker/precision.h"

namespace stoker::engine {
namespace {

/// Those that change what the ranks compute together.
std::string shared_settings(const Context& context) {
  const AcceleratorConfig& config = context.config;
  std::string text = c10::str("the precision ", context.precision.description, '\n',
                              context.attachments.scheduler ? "a scheduler\n" : "no scheduler\n");
  for (const char* name : {"grad_accum_steps", "max_grad_norm", "partition_rules", "shard_data"}) {
    text += c10::str(name, '=', to_text(config.options().find(name).get(config)), '\n');
  }
  return text + (has_budget(config) ? "a memory_budget\n" : "no memory_budget\n");
}

/// An optimizer that was loaded, or that makes its state at once, has it where the weights were.
/// Loading puts each tensor where that optimizer wants it.
void move_state_to_weights(Optimizer& optimizer, at::Device device) {
  const auto is_there = [&](const at::Tensor& state) { return state.device() == device; };
  if (!std::ranges::all_of(optim::state_tensors(optimizer), is_there))
    optimizer.load_state_dict(optimizer.state_dict());
}

}  // namespace

std::optional<LossScaleConfig> loss_scale_for(const Context& context) {
  const std::optional<LossScaleConfig>& given = context.attachments.loss_scale;
  return !given && context.precision.needs_loss_scale ? LossScaleConfig() : given;
}

std::unique_ptr<distributed::Strategy> make_strategy(Context& context) {
  AcceleratorConfig& config = context.config;
  dispatch::install_pool();
  distributed::check_is_whole(*context.model);
  const distributed::Mesh mesh = mesh_of_job(config);
  if (mesh.ranks() == 1) return std::make_unique<distributed::Strategy>(context.train_state());

  const std::chrono::duration<double> timeout(config.distributed_timeout);
  const auto* shard_data = std::get_if<bool>(&config.shard_data);
  auto strategy = std::make_unique<distributed::MeshStrategy>(
      context.train_state(),
      distributed::MeshStrategy::Options{
          .mesh = mesh,
          .rules = partition_rules_of(config),
          .timeout = std::chrono::ceil<distributed::Timeout>(timeout),
          .is_frugal = has_budget(config),
          .shard_data = shard_data ? std::optional(*shard_data) : std::nullopt,
          .settings = shared_settings(context)});
  config.verbose = config.verbose && strategy->is_main_process();
  return strategy;
}

data::Cursor make_cursor(const Context& context, const distributed::Strategy& strategy) {
  data::Cursor cursor;
  const BatchesRef& loader = context.attachments.loader;
  if (loader) cursor.attach(loader, loader_settings(context, strategy));
  return cursor;
}

std::unique_ptr<StepExecutor> make_executor(const Context& context,
                                            distributed::Strategy& strategy) {
  if (context.precision.weights) cast_weights(*context.model, *context.precision.weights);
  if (has_budget(context.config)) {
    if (EMA* const ema = context.attachments.ema) ema->averages().stop_sharing();
    return std::make_unique<BudgetExecutor>(context, strategy);
  }
  const bool moves = std::ranges::any_of(context.model->parameters(), [&](const auto& named) {
    return named.second.device() != context.device;
  });
  context.model->move_to(context.device);
  if (moves) move_state_to_weights(*context.optimizer, context.device);
  return std::make_unique<StepExecutor>(context, strategy);
}

}  // namespace stoker::engine
