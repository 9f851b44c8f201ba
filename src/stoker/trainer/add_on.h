#pragma once

#include <c10/util/FunctionRef.h>

#include "stoker/core/tree.h"
#include "stoker/logging/logger.h"

namespace stoker {

class Trainer;

/// Hooks into a Trainer's loop. Add-ons are called in the order in which they were added, and later
/// ones wrap earlier ones' `run_batch`. One with state of its own registers it in `on_attach`.
class AddOn {
 public:
  virtual ~AddOn() = default;

  virtual void on_attach(Trainer& /*trainer*/) {}

  /// After any resume.
  virtual void on_fit_start(Trainer& /*trainer*/) {}

  virtual Tree run_batch(Trainer& /*trainer*/, const Tree& batch,
                         c10::function_ref<Tree(const Tree&)> inner) {
    return inner(batch);
  }

  virtual void logging(Trainer& /*trainer*/, const Tree& /*step*/) {}
  virtual void on_validation(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}
  virtual void on_epoch_end(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}

  /// The monitored value has improved, and the state is fit to be saved.
  virtual void on_best(Trainer& /*trainer*/) {}

  /// Not called if the run ends in an exception.
  virtual void on_fit_end(Trainer& /*trainer*/) {}
};

}  // namespace stoker
