#include "graph/gradients/adjoint.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

namespace rondo::graph {
namespace {

using Mode = Layout::Mode;
using Order = Builder::Order;

// Windows that overlap so often, and no more, each get a copy of the node to be summed.
constexpr int64_t kMostPlainOverlaps = 8;

Layout LayoutOf(std::span<const Mode> modes) {
  Layout layout;
  for (const Mode& mode : modes) layout.Append(mode);
  return layout;
}

// A layout as the starts of its contiguous runs, and their length.
std::pair<Layout, int64_t> RunsOf(const Layout& layout) {
  const std::span<const Mode> modes = layout.modes();
  if (modes.empty() || modes.back().stride != 1) return {layout, 1};
  return {LayoutOf(modes.first(modes.size() - 1)), modes.back().size};
}

// From one offset to the next. The modes come by falling stride, and do not overlap.
std::optional<int64_t> LeastDistance(const Layout& layout) {
  std::optional<int64_t> least;
  int64_t last = 0;
  for (const Mode& mode : layout.modes() | std::views::reverse) {
    least = std::min(least.value_or(mode.stride), mode.stride - last);
    last += (mode.size - 1) * mode.stride;
  }
  return least;
}

// The innermost mode that steps into what the modes after it cover. They come by falling stride.
std::optional<size_t> FindOverlap(std::span<const Mode> modes) {
  int64_t extent = 1;
  for (size_t at = modes.size(); at-- > 0;) {
    if (modes[at].stride < extent) return at;
    extent += (modes[at].size - 1) * modes[at].stride;
  }
  return std::nullopt;
}

// Sorts the modes by falling stride, with the value's axes, and drops those of one element.
void Sort(Builder& builder, std::vector<Mode>& modes, Value& value) {
  Order order(modes.size());
  std::ranges::iota(order, 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return modes[axis].stride; });
  std::vector<Mode> sorted;
  Shape shape;
  for (const int64_t axis : order) {
    if (modes[axis].size == 1) continue;
    sorted.push_back(modes[axis]);
    shape.push_back(modes[axis].size);
  }
  modes = std::move(sorted);
  value = builder.Reshape(builder.Transpose(value, order), shape);
}

}  // namespace

void Adjoint::Add(const View& view, const Contribution& gradient) {
  if (view.size() == 0) return;
  Builder& b = *builder_;
  const Layout flat = view.flat();
  const Shape shape = CommonModes(std::array{flat, gradient.value.view.flat(),
                                             gradient.factor.value_or(gradient.value).view.flat()});
  std::vector<Mode> modes(shape.size());
  Order repeated;
  for (int64_t axis = std::ssize(shape), block = 1; axis-- > 0; block *= shape[axis]) {
    modes[axis] = {shape[axis], flat.At(block)};
    if (modes[axis].stride != 0) continue;
    modes[axis].size = 1;
    repeated.push_back(axis);
  }
  Value value = b.Reshape(gradient.value, shape);
  value = gradient.factor ? b.Contract(value, b.Reshape(*gradient.factor, shape), repeated)
                          : b.Reduce(Reduction::kSum, value, repeated);
  if (gradient.negated) value = b.Apply(Op::kNeg, value);
  int64_t offset = view.offset;
  for (auto [axis, mode] : std::views::enumerate(modes)) {
    if (mode.stride >= 0) continue;
    offset += (mode.size - 1) * mode.stride;
    mode.stride = -mode.stride;
    value = b.Slice(value, axis, mode.size - 1, mode.size, -1);
  }
  AddModes(offset, std::move(modes), value);
}

void Adjoint::AddModes(int64_t offset, Modes modes, Value value) {
  Builder& b = *builder_;
  Sort(b, modes, value);
  const std::optional<size_t> outer = FindOverlap(modes);
  if (!outer) return AddPiece(offset, LayoutOf(modes), value);
  // Long windows at a long stride are cut into blocks of that stride, so that few of them overlap.
  const auto axis = static_cast<int64_t>(*outer) + 1;
  const Mode windows = modes[*outer], taps = modes[axis];
  const int64_t block = windows.stride / taps.stride, blocks = taps.size / block;
  if (std::min(windows.size, taps.size) <= kMostPlainOverlaps || block == 1 || blocks == 0 ||
      windows.stride % taps.stride != 0) {
    return AddOverlapping(offset, std::move(modes), value, *outer);
  }
  if (const int64_t rest = taps.size % block; rest > 0) {
    modes[axis].size = rest;
    AddModes(offset + blocks * windows.stride, modes, b.Slice(value, axis, blocks * block, rest));
  }
  modes[axis].size = block;
  modes.insert(modes.begin() + axis, {blocks, windows.stride});
  AddModes(offset, modes,
           b.Reshape(b.Slice(value, axis, 0, blocks * block),
                     modes | std::views::transform(&Mode::size) | std::ranges::to<Shape>()));
}

// Each step of the shorter of two modes that overlap goes to a copy of the node of its own.
void Adjoint::AddOverlapping(int64_t offset, Modes modes, const Value& value, size_t outer) {
  Builder& b = *builder_;
  Mode& shorter = modes[modes[outer].size <= modes[outer + 1].size ? outer : outer + 1];
  const int64_t copies = shorter.size;
  shorter.stride += size_;
  Adjoint apart(b, copies * size_);
  apart.AddModes(offset, std::move(modes), value);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): something has just been added.
  const Value all = b.Reshape(apart.Total().value(), {copies, size_});
  AddPiece(0, Layout(size_, 1), b.Reduce(Reduction::kSum, all, Order{0}));
}

void Adjoint::AddPiece(int64_t offset, const Layout& layout, const Value& value) {
  const Value flat{
      {value.view.node, value.view.offset, {value.view.flat()}}, value.type, value.depth};
  const auto [known, added] = pieces_.try_emplace({offset, layout}, flat);
  if (!added) known->second = builder_->Apply(Op::kAdd, known->second, flat);
}

Value Adjoint::Embed(const std::vector<Piece>& pieces, int64_t size) const {
  if (pieces[0].value.size() == size) return pieces[0].value;
  Join join;
  std::vector<Value> operands;
  const auto add_zeros = [&](int64_t offset, Layout starts, int64_t length) {
    starts.Append({length, 1});
    if (starts.size() == 0) return;
    operands.push_back(builder_->Broadcast(builder_->Float(0), {starts.size()}));
    join.parts.push_back({offset, std::move(starts)});
  };
  const Layout starts = RunsOf(pieces[0].layout).first;
  int64_t end = pieces[0].offset;
  for (const Piece& piece : pieces) {
    add_zeros(end, starts, piece.offset - end);
    join.parts.push_back({piece.offset, piece.layout});
    operands.push_back(piece.value);
    end = piece.offset + RunsOf(piece.layout).second;
  }
  for (Modes modes(starts.modes().begin(), starts.modes().end()); !modes.empty();
       modes.pop_back()) {
    --modes.back().size;
    add_zeros(end, LayoutOf(modes), pieces[0].offset + modes.back().stride - end);
    end += modes.back().size * modes.back().stride;
  }
  add_zeros(0, {}, pieces[0].offset);
  add_zeros(end, {}, size - end);
  return builder_->Add(std::move(join), Type::kFloat, size, operands);
}

std::optional<Value> Adjoint::Total() {
  // Pieces whose runs lie side by side, as a cell's gates do, become one node.
  std::map<Layout, std::vector<std::vector<Piece>>> groups;
  for (const auto& [place, value] : std::exchange(pieces_, {})) {
    const Piece piece{place.first, place.second, value};
    const auto [starts, length] = RunsOf(piece.layout);
    const int64_t room = LeastDistance(starts).value_or(size_);
    std::vector<std::vector<Piece>>& alike = groups[starts];
    const auto group = std::ranges::find_if(alike, [&](const std::vector<Piece>& own) {
      return own.back().offset + RunsOf(own.back().layout).second <= piece.offset &&
             piece.offset + length <= own[0].offset + room;
    });
    (group == alike.end() ? alike.emplace_back() : *group).push_back(piece);
  }
  std::optional<Value> total;
  for (const std::vector<Piece>& group : groups | std::views::values | std::views::join) {
    const Value whole = Embed(group, size_);
    total = total ? builder_->Apply(Op::kAdd, *total, whole) : whole;
  }
  return total;
}

}  // namespace rondo::graph
