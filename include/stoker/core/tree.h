#pragma once

// Nested tensors.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <concepts>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace stoker {

/// Tensors and numbers nested in lists and dicts: a batch, or what a forward function returns.
///
///     Tree pair{inputs, labels};
///     Tree named = Tree::Dict{{"loss", loss}, {"count", 12}};
///
/// A leaf converts to its tensor, so `model->forward(pair[0])` needs no cast.
class Tree {
 public:
  using List = std::vector<Tree>;
  using Dict = std::vector<std::pair<std::string, Tree>>;  ///< Keeps the order it was given in.

  /// The form that a tree has in another language, such as a Python batch whose tensors a list
  /// holds. It travels with the node, and only that language's bindings look inside.
  struct Structure {
    virtual ~Structure() = default;
  };

  Tree() = default;
  Tree(at::Tensor tensor) : node_(std::move(tensor)) {}
  Tree(double number) : node_(number) {}
  template <std::integral Integer>
  Tree(Integer number) : node_(static_cast<double>(number)) {}
  Tree(List list) : node_(std::move(list)) {}
  Tree(Dict dict) : node_(std::move(dict)) {}
  Tree(std::initializer_list<Tree> list) : node_(List(list)) {}

  /// The node, if it is a `Kind`: at::Tensor, double, List or Dict. Else null.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&node_);
  }

  /// These throw if the node is of another kind or lacks the entry.
  const at::Tensor& tensor() const;
  operator const at::Tensor&() const { return tensor(); }
  const Tree& operator[](int index) const;
  const Tree& operator[](std::string_view key) const;

  /// A dict's entry, or null.
  const Tree* find(std::string_view key) const;

  /// The tensors, depth first.
  std::vector<at::Tensor> tensors() const;

  /// The first size of the first tensor, which is a batch's number of samples; 1 if there is none.
  double leading_size() const;

  /// The same structure, with `change` applied to each tensor.
  Tree map(c10::function_ref<at::Tensor(const at::Tensor&)> change) const;

  /// Null for a tree that was made in C++.
  const std::shared_ptr<const Structure>& structure() const { return structure_; }
  void set_structure(std::shared_ptr<const Structure> structure) {
    structure_ = std::move(structure);
  }

  /// For messages: "a tensor of shape [2, 3]", "a list of 4".
  std::string describe() const;

 private:
  void collect(std::vector<at::Tensor>& found) const;

  std::variant<std::monostate, at::Tensor, double, List, Dict> node_;
  std::shared_ptr<const Structure> structure_;
};

}  // namespace stoker
