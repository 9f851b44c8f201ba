#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::io {

/// A pickle, read as a description of objects. Nothing that it names is looked up or called.
class Pickle {
 public:
  struct Node {
    enum class Kind { none, flag, integer, real, text, list, dict, name, call, persistent };

    Kind kind = Kind::none;
    int64_t integer = 0;  ///< A flag's value too.
    double real = 0;
    std::string text;  ///< A name is "module.attribute".
    /// A list's or tuple's entries; a dict's keys and values in turn; what is called, and its
    /// arguments; or a persistent object's id. They may be shared, and may form cycles.
    std::vector<Node*> items;
  };

  static constexpr size_t kMaxNodes = 5'000'000;

  /// Takes the opcodes that protocols 2 to 5 use for plain data. Throws c10::ValueError otherwise.
  explicit Pickle(std::string_view bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Node& root() const { return *root_; }

 private:
  std::deque<Node> nodes_;
  Node* root_ = nullptr;
};

}  // namespace stoker::io
