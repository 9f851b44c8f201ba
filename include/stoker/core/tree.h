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
  /// Trees in order.
  using List = std::vector<Tree>;

  /// Trees by key, in the order given.
  using Dict = std::vector<std::pair<std::string, Tree>>;

  /// @cond internal
  /// The form that a tree has in another language, such as a Python batch whose tensors a list
  /// holds. It travels with the node, and only that language's bindings look inside.
  struct Structure {
    virtual ~Structure() = default;
  };
  /// @endcond

  /// An empty node.
  Tree() = default;

  /// A leaf that is a tensor.
  Tree(at::Tensor tensor) : node_(std::move(tensor)) {}

  /// A leaf that is a number.
  Tree(double number) : node_(number) {}

  /// A leaf that is a number, kept as a double.
  template <std::integral Integer>
  Tree(Integer number) : node_(static_cast<double>(number)) {}

  /// A list.
  Tree(List list) : node_(std::move(list)) {}

  /// A dict.
  Tree(Dict dict) : node_(std::move(dict)) {}

  /// A list, such as `{inputs, labels}`.
  Tree(std::initializer_list<Tree> list) : node_(List(list)) {}

  /// The node, if it is a `Kind`: at::Tensor, double, List or Dict. Else null.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&node_);
  }

  /// The leaf's tensor. Throws if the node is of another kind.
  const at::Tensor& tensor() const;

  /// The same as `tensor()`.
  operator const at::Tensor&() const { return tensor(); }

  /// A list's entry. Throws if there is none.
  const Tree& operator[](int index) const;

  /// A dict's entry. Throws if there is none.
  const Tree& operator[](std::string_view key) const;

  /// A dict's entry, or null.
  const Tree* find(std::string_view key) const;

  /// The tensors, depth first.
  std::vector<at::Tensor> tensors() const;

  /// The first size of the first tensor, which is a batch's number of samples; 1 if there is none.
  double leading_size() const;

  /// The same structure, with `change` applied to each tensor.
  Tree map(c10::function_ref<at::Tensor(const at::Tensor&)> change) const;

  /// @cond internal
  /// Null for a tree that was made in C++.
  const std::shared_ptr<const Structure>& structure() const { return structure_; }
  void set_structure(std::shared_ptr<const Structure> structure) {
    structure_ = std::move(structure);
  }
  /// @endcond

  /// For messages: "a tensor of shape [2, 3]", "a list of 4".
  std::string describe() const;

 private:
  void collect(std::vector<at::Tensor>& found) const;

  std::variant<std::monostate, at::Tensor, double, List, Dict> node_;
  std::shared_ptr<const Structure> structure_;
};

}  // namespace stoker
