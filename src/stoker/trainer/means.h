#pragma once

#include "stoker/core/state.h"
#include "stoker/core/tree.h"
#include "stoker/logging.h"

namespace stoker::trainer {

/// A loss in any form that `Accelerator::step` takes, as a dict.
Tree::Dict as_step(const Tree& result);

/// The means of the single numbers in steps' dicts, weighted by the steps' counts.
class Means {
 public:
  /// Does not wait for a device.
  void add(const Tree& step, double count);

  void add(const Means& other);

  bool is_empty() const { return sums_.empty(); }

  /// The loss first. Each name gets `prefix`, unless it has it.
  Metrics values(const std::string& prefix = "") const;

  /// Those of another's `state_dict`.
  void add_sums(const State& sums);

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  struct Sum {
    std::string name;
    double total = 0;
    double count = 0;
  };

  struct Unread {
    size_t sum;
    at::Tensor value;
    double count;
  };

  size_t index_of(const std::string& name);
  void read_all() const;

  mutable std::vector<Sum> sums_;
  mutable std::vector<Unread> unread_;
};

}  // namespace stoker::trainer
