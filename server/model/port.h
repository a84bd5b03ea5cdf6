// A model's inputs and outputs under their own names.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/tensor.h"

namespace rondo {

inline constexpr int64_t kAnySize = -1;

struct Port {
  std::string name;
  DType type = DType::kF32;
  Shape shape;  // With kAnySize where that is open.
};

inline bool Fits(const Shape& shape, const Port& port) {
  return std::ranges::equal(shape, port.shape, [](int64_t size, int64_t needed) {
    return needed == kAnySize || size == needed;
  });
}

// How an input or output of an imported ONNX graph stands for a bare stack's tensor.
struct Binding {
  enum class Role : uint8_t { kX, kLengths, kH0, kC0, kY, kHn, kCn };

  // Of the values, whatever the shape is. Features always come last.
  enum class Order : uint8_t {
    kNative,           // Steps, or a state's layers, and then the batch.
    kBatchFirst,       //
    kDirectionsFirst,  // Steps, directions, batch: the y of ONNX's operators.
  };

  // The size of an axis: the factor, perhaps times the steps, perhaps times the batch.
  struct Size {
    int64_t factor = 1;
    bool steps = false, batch = false;
  };

  Port port() const {
    Port own{name, type};
    for (const Size& size : sizes)
      own.shape.push_back(size.steps || size.batch ? kAnySize : size.factor);
    return own;
  }
  Shape ShapeAt(int64_t steps, int64_t batch) const {
    Shape shape;
    for (const Size& size : sizes)
      shape.push_back(size.factor * (size.steps ? steps : 1) * (size.batch ? batch : 1));
    return shape;
  }
  bool is_input() const { return role < Role::kY; }

  std::string name;
  DType type = DType::kF32;
  std::vector<Size> sizes;
  Role role = Role::kX;
  Order order = Order::kNative;
  int64_t first = 0, count = 0;  // Which of a state's layers x directions.
  bool carried = false;          // A state that the config has the server hold, and is not listed.
};

}  // namespace rondo
