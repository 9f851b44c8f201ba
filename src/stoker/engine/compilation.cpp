#include "stoker/engine/compilation.h"

namespace stoker::engine {
namespace {

/// Each of these must see a model's ops one by one, and compiled code hides them.
std::optional<std::string> obstacle_in(const AcceleratorConfig& config,
                                       const Precision& precision) {
  if (has_budget(config)) return "a memory_budget cannot plan for compiled code";
  if (precision.fp8) return "an FP8 dtype does not reach compiled code";
  const distributed::Mesh mesh = mesh_of_job(config);
  if (mesh.size(distributed::Axis::dp) == mesh.ranks()) return std::nullopt;
  return "the mesh '" + mesh.text() + "' cannot split compiled code";
}

}  // namespace

Compilation Compilation::choose(const AcceleratorConfig& config, const Precision& precision,
                                at::Device device,
                                const std::optional<std::string>& hosts_obstacle) {
  const bool is_demanded = config.compile == OptionValue(true);
  const std::string unused = config.compile_mode == AcceleratorConfig().compile_mode
                                 ? ""
                                 : ", so compile_mode is not used";
  if (config.compile == OptionValue(false) || (!is_demanded && !device.is_cuda()))
    return {false, "off" + unused};
  const std::optional<std::string> obstacle =
      hosts_obstacle ? hosts_obstacle : obstacle_in(config, precision);
  if (!obstacle) return {true, "on"};
  TORCH_CHECK_VALUE(!is_demanded, "compile=True cannot be used, since ", *obstacle,
                    "; leave compile at 'auto'");
  return {false, "off (" + *obstacle + ")" + unused};
}

}  // namespace stoker::engine
