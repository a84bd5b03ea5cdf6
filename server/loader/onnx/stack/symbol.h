// What is known of a tensor at any number of steps and any batch, and changes of its layout.
//
// Each function throws a graph::BuildError where it cannot prove its result. The message goes on
// from the name of a node: "takes a part of the steps".
#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "graph/builder.h"
#include "server/model/port.h"

namespace rondo::onnx::stack {

template <typename... Args>
[[noreturn]] void Decline(std::format_string<const Args&...> format, const Args&... args) {
  graph::Throw(Code::kInvalidArgument, format, args...);
}

// An integer: the factor, perhaps times the open number of steps, perhaps times the open batch.
struct Size {
  bool open() const { return steps || batch; }
  bool operator==(const Size&) const = default;

  int64_t factor = 1;
  bool steps = false, batch = false;
};

using Sizes = std::vector<Size>;

Size operator*(Size a, Size b);
Size operator/(Size a, Size b);  // With no remainder.
Size Product(std::span<const Size> sizes);
int64_t Fixed(Size size);

// One direction of one layer's outputs or state, or a whole input that has neither.
struct Part {
  bool operator==(const Part&) const = default;

  // kY comes from a recurrent layer. kX is x itself, at index 0, or comes from any other layer.
  Binding::Role role = Binding::Role::kX;
  int64_t index = 0;  // For all but kX: layer * directions + direction.
  bool last = false;  // Of a sequence, only its last step.
};

// One of the nested loops that go through a tensor's elements in row-major order.
struct Loop {
  enum class Over : uint8_t { kSteps, kBatch, kParts, kFeatures };

  bool operator==(const Loop&) const = default;

  Over over = Over::kSteps;
  Size size;
};

// Without those of size 1, whose place makes no difference.
std::vector<Loop> Loops(std::vector<Loop> loops);

// Elements that depend on the inputs' elements.
struct Data {
  bool has_steps() const;

  std::vector<Part> parts;
  std::vector<Loop> loops;
  bool padded = false;  // Whether steps past a row's length are zero.
};

// The open number of steps less one. It is no Size, so no arithmetic or shape can take it.
struct LastIndex {};

struct Symbol {
  const Data& data() const;
  const Sizes& list() const;
  Size uniform() const;  // What every element is.
  size_t Axis(int64_t axis) const;

  Sizes shape;
  // Data, a short list of integers with one axis at most, or one integer in every place.
  std::variant<Data, Sizes, Size, LastIndex> elements;
};

// The loops of each axis of data. Empty where an axis ends within a loop.
std::vector<std::vector<Loop>> LoopsByAxis(const Symbol& x);

Symbol Reshape(Symbol x, Sizes shape);
Symbol Transpose(const Symbol& x, std::span<const int64_t> order);
// The bounds are those of ONNX's Slice.
Symbol Slice(Symbol x, size_t axis, int64_t start, int64_t end);
Symbol Concat(const Symbol& a, const Symbol& b, size_t axis);

// An end of a slice that no sequence reaches.
inline constexpr int64_t kEndless = int64_t{1} << 30;
// The most integers in a list, and the most parts.
inline constexpr size_t kLongestList = 256;

}  // namespace rondo::onnx::stack
