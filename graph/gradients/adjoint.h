// The gradient at one node, from those at the views through which it is read.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "graph/builder.h"

namespace rondo::graph {

// A gradient with the elements of a view: `value`, times any `factor`, perhaps negated.
struct Contribution {
  Value value;
  std::optional<Value> factor;
  bool negated = false;
};

// The builder outlives it.
class Adjoint {
 public:
  Adjoint(Builder& builder, int64_t size) : builder_(&builder), size_(size) {}

  void Add(const View& view, const Contribution& gradient);
  // The sum for each element of the node. Absent where nothing was added.
  std::optional<Value> Total();

 private:
  // Elements at distinct places. Each mode lies within one step of the mode before it.
  struct Piece {
    int64_t offset = 0;
    Layout layout;
    Value value;
  };
  using Modes = std::vector<Layout::Mode>;

  // In these, the value has an axis for each mode, and all strides are positive.
  void AddModes(int64_t offset, Modes modes, Value value);
  void AddOverlapping(int64_t offset, Modes modes, const Value& value, size_t outer);
  void AddPiece(int64_t offset, const Layout& layout, const Value& value);

  // `size` elements: the pieces, which differ only in their last contiguous run, and zeros.
  Value Embed(const std::vector<Piece>& pieces, int64_t size) const;

  Builder* builder_;
  int64_t size_;
  std::map<std::pair<int64_t, Layout>, Value> pieces_;  // By their offsets and layouts.
};

}  // namespace rondo::graph
