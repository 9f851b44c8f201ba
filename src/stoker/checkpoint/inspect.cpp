#include <algorithm>
#include <iomanip>
#include <sstream>

#include "stoker/checkpoint/series.h"
#include "stoker/checkpoints.h"
#include "stoker/hardware.h"
#include "stoker/io/state_file.h"

namespace stoker {
namespace {

/// Names come from the file, and must not be able to send commands to a terminal.
std::string harmless(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

void describe_part(std::ostream& out, const std::string& name, size_t width, const State& state,
                   bool list_tensors) {
  const NamedTensors tensors = io::encode(state).tensors;
  double bytes = 0;
  for (const auto& named : tensors) bytes += static_cast<double>(named.second.nbytes());
  std::vector<std::string> facts;
  if (!tensors.empty()) {
    facts.push_back(c10::str(tensors.size(), tensors.size() == 1 ? " tensor, " : " tensors, ",
                             format_bytes(bytes)));
  }
  if (const auto* dict = state.as<State::Dict>()) {
    for (const auto& [key, entry] : *dict) {
      const bool is_plain = entry.as<int64_t>() || entry.as<double>() || entry.as<std::string>();
      if (is_plain && facts.size() < 6) facts.push_back(key + "=" + entry.describe());
    }
  }
  if (facts.empty()) facts.push_back(state.describe());
  out << "  " << std::left << std::setw(static_cast<int>(width)) << harmless(name) << "  "
      << harmless(c10::Join(", ", facts)) << '\n';
  if (!list_tensors) return;
  for (const auto& [path, tensor] : tensors) {
    out << "    " << harmless(path) << "  " << tensor.scalar_type() << ' ' << tensor.sizes()
        << '\n';
  }
}

}  // namespace

std::string inspect(const Path& path, bool list_tensors) {
  std::ostringstream out;
  const std::optional<Path> directory = checkpoint::try_locate(path);
  if (!directory) {
    out << path.string() << '\n';
    describe_part(out, "weights", 0, read_weights(path), list_tensors);
    return out.str();
  }
  const checkpoint::Manifest manifest = checkpoint::Manifest::read(*directory);
  out << directory->string() << (manifest.is_best ? " (its run's best when saved)\n" : "\n");
  constexpr size_t kWidestColumn = 40;
  size_t width = 0;
  for (const auto& part : manifest.parts)
    width = std::clamp(part.name.size(), width, kWidestColumn);
  for (const auto& part : manifest.parts) {
    describe_part(out, part.name, width, checkpoint::read(*directory, {part.name})[part.name],
                  list_tensors);
  }
  out << "All checksums match.\n";
  return out.str();
}

}  // namespace stoker
