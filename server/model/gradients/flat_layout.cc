#include "server/model/gradients/flat_layout.h"

namespace rondo {

void FlatLayout::Add(const std::string& name, const Shape& shape) {
  constexpr int64_t kAlignment = 4;
  RoundUp(kAlignment);
  size = (places[name] = {shape, size}).end();
}

Matrix FlatLayout::Within(const Matrix& all, const std::string& name) const {
  const auto found = places.find(name);
  if (found == places.end() || found->second.end() > all.size()) return {};
  const auto& [shape, first] = found->second;
  const int64_t columns = shape.empty() ? 1 : shape.back();
  return {all.Columns(first, 0).data, DType::kF32, columns == 0 ? 0 : Elements(shape) / columns,
          columns};
}

}  // namespace rondo
