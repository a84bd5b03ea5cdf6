#include "server/loader/onnx/stack/symbol.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace rondo::onnx::stack {
namespace {

using Over = Loop::Over;
using Axes = std::vector<std::vector<Loop>>;

Axes WholeLoops(const Symbol& x) {
  Axes axes = LoopsByAxis(x);
  if (axes.empty()) Decline("cuts across the steps, the batch or the features");
  return axes;
}

std::vector<Loop> Flattened(const Axes& axes) {
  std::vector<Loop> loops;
  for (const std::vector<Loop>& axis : axes) loops.insert(loops.end(), axis.begin(), axis.end());
  return Loops(std::move(loops));
}

// Those of x, where that axis begins with the loop over the parts, even if there is only one.
Axes PartsFirst(const Symbol& x, size_t axis) {
  Axes axes = WholeLoops(x);
  if (x.data().parts.size() == 1) axes[axis].insert(axes[axis].begin(), {Over::kParts, {1}});
  if (axes[axis].empty() || axes[axis][0].over != Over::kParts)
    Decline("works along another axis than that of the layers or directions");
  return axes;
}

// A file that fixes its steps is served at any number, so only -1 names the last of them.
Symbol LastStep(Symbol x, size_t axis, int64_t start, int64_t end) {
  const Size steps = std::exchange(x.shape[axis], {1});
  Data& data = std::get<Data>(x.elements);
  const auto loop = std::ranges::find(data.loops, Over::kSteps, &Loop::over);
  if (loop->size != steps || start != -1 || end < (steps.open() ? kEndless : steps.factor))
    Decline("takes a part of the steps, other than step -1");
  if (data.padded) Decline("takes the last step, which is padding in a shorter row");
  data.loops.erase(loop);
  for (Part& part : data.parts) part.last = true;
  return x;
}

template <typename T>
void Keep(std::vector<T>& all, int64_t start, int64_t end) {
  all = std::vector<T>(all.begin() + start, all.begin() + end);
}

template <typename T>
std::vector<T> Joined(std::vector<T> a, const std::vector<T>& b) {
  if (a.size() + b.size() > kLongestList) Decline("joins more than {} things", kLongestList);
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace

Size operator*(Size a, Size b) {
  Size product{0, a.steps || b.steps, a.batch || b.batch};
  if (__builtin_mul_overflow(a.factor, b.factor, &product.factor) || (a.steps && b.steps) ||
      (a.batch && b.batch)) {
    Decline("computes a size that no tensor has");
  }
  return product.factor == 0 ? Size{0} : product;
}

Size operator/(Size a, Size b) {
  if (b.factor <= 0 || a.factor % b.factor != 0 || (b.steps && !a.steps) || (b.batch && !a.batch))
    Decline("divides sizes, and may leave a remainder");
  return {a.factor / b.factor, a.steps != b.steps, a.batch != b.batch};
}

Size Product(std::span<const Size> sizes) {
  return std::ranges::fold_left(sizes, Size(), std::multiplies());
}

int64_t Fixed(Size size) {
  if (size.open()) Decline("depends on the number of steps or on the batch");
  return size.factor;
}

std::vector<Loop> Loops(std::vector<Loop> loops) {
  std::erase_if(loops, [](const Loop& loop) { return loop.size == Size{1}; });
  return loops;
}

bool Data::has_steps() const { return std::ranges::contains(loops, Over::kSteps, &Loop::over); }

const Data& Symbol::data() const {
  if (const auto* data = std::get_if<Data>(&elements)) return *data;
  Decline("takes a constant or a size in place of a layer's outputs");
}

const Sizes& Symbol::list() const {
  if (const auto* list = std::get_if<Sizes>(&elements)) return *list;
  if (std::holds_alternative<LastIndex>(elements)) Decline("depends on the number of steps");
  Decline("computes what a native model does not");
}

Size Symbol::uniform() const {
  if (const auto* size = std::get_if<Size>(&elements)) return *size;
  const Sizes& all = list();
  if (all.empty() || std::ranges::count(all, all[0]) != std::ssize(all))
    Decline("takes integers that differ from each other");
  return all[0];
}

size_t Symbol::Axis(int64_t axis) const {
  const int64_t rank = std::ssize(shape);
  if (axis < -rank || axis >= rank) Decline("names axis {} of {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Axes LoopsByAxis(const Symbol& x) {
  const std::vector<Loop>& loops = x.data().loops;
  Axes axes;
  auto next = loops.begin();
  for (const Size size : x.shape) {
    axes.emplace_back();
    for (Size covered; covered != size; covered = covered * next++->size) {
      if (next == loops.end()) return {};
      axes.back().push_back(*next);
    }
  }
  return axes;
}

Symbol Reshape(Symbol x, Sizes shape) {
  const auto negative = [](Size size) { return size.factor < 0; };
  if (Product(shape) != Product(x.shape) || std::ranges::any_of(shape, negative) ||
      shape.size() > kMaxRank) {
    Decline("has a shape that does not fit at every size");
  }
  if (shape.size() > 1 && std::holds_alternative<Sizes>(x.elements)) x.elements = x.uniform();
  x.shape = std::move(shape);
  return x;
}

Symbol Transpose(const Symbol& x, std::span<const int64_t> order) {
  if (order.size() != x.shape.size()) Decline("does not name each axis once");
  Symbol turned = x;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    if (!std::ranges::contains(order, axis)) Decline("does not name each axis once");
    turned.shape[axis] = x.shape[x.Axis(order[axis])];
  }
  if (auto* data = std::get_if<Data>(&turned.elements); data != nullptr && !order.empty()) {
    const Axes before = WholeLoops(x);
    Axes after;
    for (const int64_t axis : order) after.push_back(before[axis]);
    data->loops = Flattened(after);
  }
  return turned;
}

Symbol Slice(Symbol x, size_t axis, int64_t start, int64_t end) {
  if (start == 0 && end >= kEndless && end >= x.shape[axis].factor) return x;
  auto* data = std::get_if<Data>(&x.elements);
  if (data != nullptr && std::ranges::contains(WholeLoops(x)[axis], Over::kSteps, &Loop::over))
    return LastStep(std::move(x), axis, start, end);
  const int64_t size = Fixed(x.shape[axis]);
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, start, size);
  if (end - start == size) return x;
  if (auto* list = std::get_if<Sizes>(&x.elements)) Keep(*list, start, end);
  if (data != nullptr) {
    Axes axes = PartsFirst(x, axis);
    const int64_t each = size / std::ssize(data->parts);
    if (start == end || start % each != 0 || end % each != 0)
      Decline("takes a part of the batch or of the features");
    Keep(data->parts, start / each, end / each);
    axes[axis][0].size = {std::ssize(data->parts)};
    data->loops = Flattened(axes);
  }
  x.shape[axis] = {end - start};
  return x;
}

Symbol Concat(const Symbol& a, const Symbol& b, size_t axis) {
  Symbol joined = a;
  if (a.shape.size() == b.shape.size()) joined.shape[axis] = b.shape[axis];
  int64_t size = 0;
  if (joined.shape != b.shape ||
      __builtin_add_overflow(Fixed(a.shape[axis]), Fixed(b.shape[axis]), &size)) {
    Decline("joins shapes that do not fit");
  }
  joined.shape[axis] = {size};
  if (auto* list = std::get_if<Sizes>(&joined.elements)) {
    *list = Joined(*list, b.list());
  } else if (auto* data = std::get_if<Data>(&joined.elements)) {
    Axes axes = PartsFirst(a, axis), others = PartsFirst(b, axis);
    data->parts = Joined(data->parts, b.data().parts);
    axes[axis][0].size = others[axis][0].size = {std::ssize(data->parts)};
    if (axes != others) Decline("joins values of different layouts");
    data->loops = Flattened(axes);
  } else if (a.uniform() != b.uniform()) {
    Decline("joins constants that differ");
  }
  return joined;
}

}  // namespace rondo::onnx::stack
