#include "server/loader/onnx/causal/windows.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace rondo::onnx::causal {
namespace {

// Up to this many places each have a state of their own. Those form no cycle, so the engine runs
// all steps of a chunk at once. Snapshots rely on this number.
constexpr int64_t kMostSeparatePlaces = 16;
constexpr int64_t kMostPlaces = 1 << 20;

void CheckCount(int64_t count) {
  if (count > kMostPlaces || count < -kMostPlaces)
    Decline("reaches over more than {} steps", kMostPlaces);
}

// The tensor, with what was first along that axis in the last `count` steps in front of it. Before
// the first step those are `fill`, or zeros where that is null.
Fact WithHistory(Writer& writer, const Fact& x, int64_t axis, int64_t count, const Fact* fill) {
  if (count == 0) return x;
  CheckCount(count);
  Shape shape = x.shape;
  shape[axis] = count;
  const bool filled = fill != nullptr && !fill->zero;
  const Fact first = filled ? writer.Expand(*fill, shape) : Fact();
  const int64_t piece = shape[axis] = count <= kMostSeparatePlaces ? 1 : count;
  std::vector<Fact> parts = {x};
  for (int64_t at = count - piece; at >= 0; at -= piece) {
    const Fact state = writer.AddState(x.type, shape);
    const Fact part =
        filled ? StartingFrom(writer, state, writer.Slice(first, axis, at, piece)) : state;
    Fact next = writer.Slice(parts[0], axis, 0, 1);
    if (piece > 1) next = writer.Concat({writer.Slice(part, axis, 1, piece - 1), next}, axis);
    writer.SetNext(state, next);
    parts.insert(parts.begin(), part);
  }
  return writer.Concat(parts, axis);
}

void Shift(Steps& time, int64_t count) {
  CheckCount(count);
  for (int64_t* place : {&time.extra, &time.newest, &time.known}) CheckCount(*place += count);
}

}  // namespace

void RefuseLate(const Steps& time) {
  throw Blamed{Fail(Code::kFailedPrecondition, "{} looks ahead in time", time.culprit).error()};
}

const Steps& PlainTime(const Fact& x) {
  const Steps& time = *x.as<Steps>();
  if (x.shape[time.axis] != time.width())
    Decline("moves along an axis that has several places for each step");
  return time;
}

Fact AlongTime(Writer& writer, Fact tensor, Steps time) {
  time.known = std::min({time.known, time.newest, time.extra});
  time.at_least |= time.extra < -1;
  if (time.known >= 0 && time.extra == 0) time.culprit.clear();
  if (time.known < 0 && time.culprit.empty()) time.culprit = writer.origin();
  const int64_t useful = std::max<int64_t>(time.known, 0);
  tensor.constant = nullptr;
  tensor.kind = time;
  return time.newest > useful ? Narrow(writer, tensor, useful) : tensor;
}

Fact Places(Writer& writer, const Fact& x, int64_t first, int64_t last) {
  const Steps& time = PlainTime(x);
  const int64_t oldest = std::min<int64_t>(time.newest, 0), from = std::min(first, oldest);
  const Fact all = WithHistory(writer, x, time.axis, oldest - from, nullptr);
  return writer.Slice(all, time.axis, first - from, last - first + 1);
}

Fact Narrow(Writer& writer, const Fact& x, int64_t newest) {
  Steps time = *x.as<Steps>();
  if (time.newest <= newest) return x;
  Fact narrow = Places(writer, x, std::min<int64_t>(newest, 0), newest);
  time.newest = newest;
  time.known = std::min(time.known, newest);
  narrow.kind = std::move(time);
  return narrow;
}

Fact PadFront(Writer& writer, const Fact& x, int64_t count, const Fact& fill) {
  if (count == 0) return x;
  Steps time = PlainTime(x);
  const int64_t late = std::max<int64_t>(-time.newest, 0), newest = time.newest;
  Shift(time, count);
  if (count < 0)
    return AlongTime(writer, Places(writer, x, newest + 1 - time.width(), newest), time);
  Fact own = x;
  if (late > 0) {
    Fact one = fill;
    if (fill.zero) one = writer.Number(x.type, 0);
    if (one.rank() > 0 && one.shape[time.axis] > 1) RefuseLate(PlainTime(x));
    own = writer.Apply("Where", {HasHadSteps(writer, late), x, one});
  }
  own = WithHistory(writer, own, time.axis, std::max<int64_t>(count - late, 0), &fill);
  own.zero = false;
  return AlongTime(writer, own, time);
}

Fact PadBack(Writer& writer, Fact x, int64_t count) {
  if (count == 0) return x;
  Steps time = PlainTime(x);
  CheckCount(count);
  CheckCount(time.extra += count);
  return AlongTime(writer, std::move(x), time);
}

Fact FirstPlaces(Writer& writer, const Fact& x, int64_t first, int64_t end) {
  const Steps& time = PlainTime(x);
  if (time.known < 0) RefuseLate(time);
  if (end - 1 > time.known) LooksAhead("looks ahead to step {}", end - 1 - time.known);
  const Fact now = Places(writer, x, first, end - 1);
  const Fact state = writer.AddState(x.type, now.shape);
  Fact kept = StartingFrom(writer, state, now);
  writer.SetNext(state, kept);
  kept.zero = x.zero;
  return kept;
}

Fact LastPlaces(Writer& writer, const Fact& x, int64_t count) {
  const Steps& time = PlainTime(x);
  if (time.known < 0 && time.extra >= 0) RefuseLate(time);
  if (time.known < time.extra || time.at_least || count - 1 > time.extra)
    LooksAhead("takes places that are counted from the end of the sequence");
  Fact last = Places(writer, x, time.extra - count + 1, time.extra);
  last.kind = Last{writer.origin()};
  return last;
}

Fact StartingFrom(Writer& writer, const Fact& state, const Fact& first) {
  if (first.zero) return state;
  return writer.Apply("Where", {HasHadSteps(writer, 1), state, first});
}

Fact HasHadSteps(Writer& writer, int64_t count) {
  Fact& found = writer.step_flags()[count];
  if (found.given()) return found;
  const Fact yes = writer.Reshape(writer.Number(DType::kBool, 1), {1});
  return found =
             writer.Reshape(writer.Slice(WithHistory(writer, yes, 0, count, nullptr), 0, 0, 1), {});
}

}  // namespace rondo::onnx::causal
