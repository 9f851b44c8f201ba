#include "stoker/checkpoint/parts.h"

#include "stoker/core/errors.h"

namespace stoker::checkpoint {

State gather(const Parts& parts) {
  State::Dict states;
  for (const Part& part : parts) states.emplace_back(part.name, part.object.save());
  return states;
}

void restore(const Parts& parts, const State& saved, const std::string& source) {
  Parts present;
  for (const Part& part : parts) {
    if (saved.find(part.name)) {
      present.push_back(part);
      continue;
    }
    TORCH_CHECK_VALUE(part.if_absent != Part::IfAbsent::refuse, source, " has no '", part.name,
                      "', but this run has; set the run up as it was when that was saved");
    if (part.if_absent == Part::IfAbsent::warn) {
      TORCH_WARN("'", part.name, "' starts afresh, since ", source, " does not have it.");
    }
  }

  const State before = gather(present).snapshot();
  try {
    for (const Part& part : present) {
      in_context(c10::str(source, " does not fit this run's '", part.name, "'"),
                 [&] { part.object.load(saved[part.name]); });
    }
  } catch (...) {
    // All of them, since loading one may have touched another, as a schedule does its optimizer.
    for (const Part& part : present) {
      try {
        part.object.load(before[part.name]);
      } catch (const std::exception& error) {
        TORCH_WARN("'", part.name, "' could not be put back as it was: ", message_of(error));
      }
    }
    throw;
  }
}

}  // namespace stoker::checkpoint
