#include "server/loader/onnx/import/fourier.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace rondo::onnx::lowering {
namespace {

// A shorter transform is one product.
constexpr int64_t kTwoStagesFrom = 128;

// A table [groups, inputs, input parts, outputs, output parts] that multiplies input n of group g
// by scale * w^(n * (g + k * groups)) for output k, where w is the root of unity of that length.
Value Twiddles(Emitter& b, const Shape& shape, int64_t length, bool inverse, double scale) {
  std::vector<float> table;
  table.reserve(b.Reserve(shape));
  std::vector<double> cosines(b.Reserve({length})), sines(length);
  for (int64_t turn = 0; turn < length; ++turn) {
    const double angle =
        2 * std::numbers::pi * static_cast<double>(turn) / static_cast<double>(length);
    // The zeros are exact, so that a real bin stays real.
    cosines[turn] = 4 * turn == length || 4 * turn == 3 * length ? 0 : scale * std::cos(angle);
    sines[turn] = 2 * turn == length ? 0 : (inverse ? scale : -scale) * std::sin(angle);
  }
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    const int64_t group = row / shape[2] / shape[1], input = row / shape[2] % shape[1];
    const bool imaginary = row % shape[2] == 1;
    for (int64_t output = 0; output < shape[3]; ++output) {
      const int64_t turn = input * (group + output * shape[0]) % length;
      table.push_back(static_cast<float>(imaginary ? -sines[turn] : cosines[turn]));
      if (shape[4] == 2)
        table.push_back(static_cast<float>(imaginary ? cosines[turn] : sines[turn]));
    }
  }
  return b.Floats(shape, std::move(table));
}

// Of x [rows, groups, inputs, parts] and Twiddles. It gives [rows, groups, outputs, parts].
Value Stage(Emitter& b, const Value& x, const Value& twiddles) {
  return b.Regroup(b.Contract(b.Trailing(x, 2), twiddles, Axes{2, 3}), 2, 2, {});
}

// Of x [rows, samples, parts], which is cut or filled with zeros to the transform's length. It
// gives [rows, bins, parts]. In two stages, sample i * high + j goes to bin k + l * low: the first
// stage sums over i for each k, and the second over j for each l.
Value TransformRows(Emitter& b, const Value& x, const Transform& t) {
  const double scale = t.inverse ? 1 / static_cast<double>(t.length) : 1;
  const int64_t samples = std::min(x.size(1), t.length), rows = x.size(0), parts = x.size(2);
  const int64_t low = t.length < kTwoStagesFrom ? 1 : Factor(t.length), high = t.length / low;
  if (low == 1) {
    const Value twiddles =
        Twiddles(b, {1, samples, parts, t.bins, t.parts}, t.length, t.inverse, scale);
    return b.At(Stage(b, b.Unsqueeze(b.Slice(x, 1, 0, samples), 1), twiddles), 1, 0);
  }
  const int64_t filled = CeilDiv(samples, high), wanted = CeilDiv(t.bins, low);
  const Value grid = b.Regroup(b.Extract(x, 1, 0, filled * high), 1, 1, {filled, high});
  const Value first =
      Stage(b, b.MoveAxis(grid, 2, 1), Twiddles(b, {1, filled, parts, low, 2}, low, t.inverse, 1));
  const Value second =
      Stage(b, b.MoveAxis(first, 2, 1),
            Twiddles(b, {low, high, 2, wanted, t.parts}, t.length, t.inverse, scale));
  return b.Slice(b.Reshape(b.MoveAxis(second, 2, 1), {rows, wanted * low, t.parts}), 1, 0, t.bins);
}

}  // namespace

int64_t Factor(int64_t length) {
  auto factor = static_cast<int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % factor != 0) --factor;
  return factor;
}

Value Transformed(Emitter& b, const Value& x, const Transform& t) {
  const int64_t outer = x.rank() - 2, parts = x.shape().back();
  if (parts != 1 && parts != 2)
    Reject("its signal's last axis has {} places; it needs 1, or 2 for complex numbers", parts);
  const Shape rows = SizesOf(x, AxisRange(0, outer));
  return b.Regroup(TransformRows(b, b.Regroup(x, 0, outer, {Elements(rows)}), t), 0, 1, rows);
}

Value WithMirrors(Emitter& b, const Value& x, int64_t length) {
  const int64_t axis = x.rank() - 2, bins = std::min(x.size(axis), length / 2 + 1);
  std::vector<float> counts(b.Reserve({bins}));
  for (int64_t bin = 0; bin < bins; ++bin) counts[bin] = bin == 0 || 2 * bin == length ? 1 : 2;
  return b.Times(b.Slice(x, axis, 0, bins), b.Floats({bins, 1}, std::move(counts)));
}

}  // namespace rondo::onnx::lowering
