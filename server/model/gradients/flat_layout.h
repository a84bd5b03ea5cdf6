// Where a model's weights lie in one buffer of floats.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/tensor.h"
#include "kernels/matrix.h"

namespace rondo {

// Zeros fill the gaps.
struct FlatLayout {
  struct Place {
    int64_t end() const { return first + Elements(shape); }

    Shape shape;
    int64_t first = 0;
  };

  // It begins where a product reads it fastest.
  void Add(const std::string& name, const Shape& shape);
  void RoundUp(int64_t multiple) { size = (size + multiple - 1) / multiple * multiple; }

  // A tensor's rows. Empty where there is no such tensor, or it lies past the buffer.
  Matrix Within(const Matrix& all, const std::string& name) const;

  std::map<std::string, Place> places;
  int64_t size = 0;
};

}  // namespace rondo
