#include "stoker/io/pickle.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/io/bytes.h"

namespace stoker::io {
namespace {

using Node = Pickle::Node;
using Kind = Node::Kind;

/// The stack machine that Python's `pickletools` describes.
class Machine {
 public:
  Machine(std::string_view bytes, std::deque<Node>& nodes) : rest_(bytes), nodes_(&nodes) {}

  Node* run() {
    for (auto opcode = number<uint8_t>(); opcode != '.'; opcode = number<uint8_t>()) {
      step(opcode);
      // One byte of a pickle can add to any of these.
      TORCH_CHECK_VALUE(std::max({nodes_->size(), stack_.size(), marks_.size(), memo_.size()}) <=
                            Pickle::kMaxNodes,
                        "its pickle has more than ", Pickle::kMaxNodes, " values");
    }
    return pop();
  }

 private:
  void step(uint8_t opcode) {
    switch (opcode) {
      case 0x80: return void(take(1));  // PROTO
      case 0x95: return void(take(8));  // FRAME
      case '(': return marks_.push_back(stack_.size());
      case 'N': return push({});
      case 0x88:
      case 0x89: return push({.kind = Kind::flag, .integer = opcode == 0x88});
      case 'K': return push_integer(number<uint8_t>());
      case 'M': return push_integer(number<uint16_t>());
      case 'J': return push_integer(number<int32_t>());
      case 0x8a: return push_long(take(number<uint8_t>()));
      case 0x8b: return push_long(take(number<uint32_t>()));
      case 'C': return push_other("bytes", take(number<uint8_t>()));
      case 'B': return push_other("bytes", take(number<uint32_t>()));
      case 0x96: return push_other("bytearray", take(number<uint64_t>()));
      case 0x8f: return push_other("set", "");
      case 0x90: return void(pop_to_mark());  // A set's members.
      case 0x91: return push_other("frozenset", pop_to_mark());
      case '0': return void(pop());
      case '1': return void(pop_to_mark());
      case 'G':
        return push({.kind = Kind::real,
                     .real = std::bit_cast<double>(__builtin_bswap64(number<uint64_t>()))});
      case 'X': return push_text(Kind::text, take(number<uint32_t>()));
      case 0x8c: return push_text(Kind::text, take(number<uint8_t>()));
      case '}': return push({.kind = Kind::dict});
      case ']':
      case ')': return push({.kind = Kind::list});
      case 't': return push({.kind = Kind::list, .items = pop_to_mark()});
      case 0x85:
      case 0x86:
      case 0x87: return push({.kind = Kind::list, .items = pop(opcode - 0x84)});
      case 'a': return extend(Kind::list, pop(1));
      case 'e': return extend(Kind::list, pop_to_mark());
      case 's': return extend(Kind::dict, pop(2));
      case 'u': return extend(Kind::dict, pop_to_mark());
      case 'q': return remember(number<uint8_t>());
      case 'r': return remember(number<uint32_t>());
      case 0x94: return remember(memo_.size());
      case 'h': return recall(number<uint8_t>());
      case 'j': return recall(number<uint32_t>());
      case 'c': {
        const std::string_view module = line();
        return push_name(module, line());
      }
      case 0x93: {
        const std::vector<Node*> parts = pop(2);
        return push_name(parts[0]->text, parts[1]->text);
      }
      case 'R':
      case 0x81: return push_call(pop(2));
      case 0x92: {
        pop();  // The keywords.
        return push_call(pop(2));
      }
      case 'b': return void(pop());  // An object's attributes, such as a state dict's _metadata.
      case 'Q': return push({.kind = Kind::persistent, .items = pop(1)});
      default:
        TORCH_CHECK_VALUE(false, "its pickle has opcode ", int{opcode},
                          ", which a plain state dict does not need");
    }
  }

  std::string_view take(size_t size) {
    TORCH_CHECK_VALUE(size <= rest_.size(), "its pickle is cut short");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <class Number>
  Number number() {
    return number_at<Number>(take(sizeof(Number)));
  }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  void push(Node node) { stack_.push_back(&nodes_->emplace_back(std::move(node))); }

  void push_integer(int64_t whole) { push({.kind = Kind::integer, .integer = whole}); }
  void push_text(Kind kind, std::string_view text) {
    push({.kind = kind, .text = std::string(text)});
  }

  void push_name(std::string_view module, std::string_view attribute) {
    push_text(Kind::name, printable(module) + "." + printable(attribute));
  }

  /// A value that no state dict has, and that a reader refuses by this name if it comes to it.
  void push_other(std::string_view kind, const auto& /*content*/) { push_text(Kind::name, kind); }

  void push_long(std::string_view bytes) {
    if (bytes.size() > 8) return push_other("whole number of more than 64 bits", bytes);
    std::string wide(bytes);
    wide.resize(8, !bytes.empty() && (bytes.back() & 0x80) != 0 ? '\xff' : '\0');
    push_integer(number_at<int64_t>(wide));
  }

  void push_call(std::vector<Node*> parts) {
    const bool makes_dict = parts[0]->text == "collections.OrderedDict" && parts[1]->items.empty();
    makes_dict ? push({.kind = Kind::dict}) : push({.kind = Kind::call, .items = std::move(parts)});
  }

  std::vector<Node*> pop(size_t count) {
    TORCH_CHECK_VALUE(count <= stack_.size(), "its pickle is damaged");
    std::vector<Node*> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  Node* pop() { return pop(1)[0]; }

  std::vector<Node*> pop_to_mark() {
    TORCH_CHECK_VALUE(!marks_.empty(), "its pickle is damaged");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  Node& top() {
    TORCH_CHECK_VALUE(!stack_.empty(), "its pickle is damaged");
    return *stack_.back();
  }

  void extend(Kind kind, const std::vector<Node*>& items) {
    if (top().kind == Kind::call) return;  // Of some other class, which its reader refuses by name.
    TORCH_CHECK_VALUE(top().kind == kind && (kind == Kind::list || items.size() % 2 == 0),
                      "its pickle is damaged");
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void remember(size_t key) { memo_[key] = &top(); }

  void recall(size_t key) {
    TORCH_CHECK_VALUE(memo_.contains(key), "its pickle is damaged");
    stack_.push_back(memo_[key]);
  }

  std::string_view rest_;
  std::deque<Node>* nodes_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<size_t, Node*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view bytes) : root_(Machine(bytes, nodes_).run()) {}

}  // namespace stoker::io
