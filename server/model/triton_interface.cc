#include "server/model/triton_interface.h"

#include <algorithm>
#include <ranges>

namespace rondo {
namespace {

std::optional<Shape> Carry(const Shape& shape, const Shape& from, Shape to) {
  if (!Fits(shape, {.shape = from})) return std::nullopt;
  auto next = to.begin();
  for (const auto [size, declared] : std::views::zip(shape, from)) {
    if (declared != kAnySize) continue;
    next = std::find(next, to.end(), kAnySize);
    if (next == to.end()) return std::nullopt;
    *next++ = size;
  }
  return to;
}

}  // namespace

std::optional<Shape> TwoShapes::Inward(const Shape& shape) const {
  return Carry(shape, outer, inner);
}

std::optional<Shape> TwoShapes::Outward(const Shape& shape) const {
  return Carry(shape, inner, outer);
}

std::vector<Port> TritonInterface::Outer(std::vector<Port> ports, const Reshapes& reshapes) {
  for (Port& port : ports) {
    if (const auto found = reshapes.find(port.name); found != reshapes.end())
      port.shape = found->second.Outward(port.shape).value_or(found->second.outer);
  }
  return ports;
}

}  // namespace rondo
