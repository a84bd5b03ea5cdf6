// Resize, one axis after another, by tables of places and weights.
#include <algorithm>
#include <cmath>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

// How one axis is resized.
struct Scaling {
  int64_t from = 0, to = 0;
  double scale = 1;
  double start = 0, end = 1;  // The region of interest.
};

struct Settings {
  explicit Settings(const Operation& op)
      : mode(op.Text("mode", "nearest")),
        transformation(op.Text("coordinate_transformation_mode",
                               op.step.opset < 11 ? "asymmetric" : "half_pixel")),
        rounding(op.Text("nearest_mode", op.step.opset < 11 ? "" : "round_prefer_floor")),
        cubic(op.Float("cubic_coeff_a", -0.75F)),
        antialias(op.Int("antialias", 0) != 0),
        exclude_outside(op.Int("exclude_outside", 0) != 0) {}

  bool crops() const { return transformation == "tf_crop_and_resize"; }

  std::string_view mode, transformation, rounding;
  double cubic;
  bool antialias, exclude_outside;
};

// Where in the input an output lies. It is rounded to f32, as scales are, so that a place which
// should be whole is whole.
double SourceOf(const Settings& settings, const Scaling& axis, int64_t index) {
  const std::string_view name = settings.transformation;
  const auto at = static_cast<double>(index), from = static_cast<double>(axis.from),
             to = static_cast<double>(axis.to);
  const double centered = static_cast<float>((at + 0.5) / axis.scale);
  if (name == "asymmetric") return static_cast<float>(at / axis.scale);
  if (name == "tf_half_pixel_for_nn") return centered;
  if (name == "half_pixel_symmetric")
    return from / 2 * (1 - to / (axis.scale * from)) + centered - 0.5;
  if (settings.crops()) {
    const double share = axis.to > 1 ? at / (to - 1) : 0.5;
    return static_cast<float>((axis.start + share * (axis.end - axis.start)) * (from - 1));
  }
  if (axis.to == 1 && name != "half_pixel") return 0;
  return name == "align_corners" ? at * (from - 1) / (to - 1) : centered - 0.5;
}

double Nearest(const Settings& settings, const Scaling& axis, double source) {
  if (settings.rounding == "round_prefer_floor") return std::ceil(source - 0.5);
  if (settings.rounding == "round_prefer_ceil") return std::floor(source + 0.5);
  // Before opset 11 there is no choice, and ONNX Runtime rounds up where it shrinks.
  const bool up = settings.rounding.empty() ? axis.scale < 1 : settings.rounding == "ceil";
  return up ? std::ceil(source) : std::floor(source);
}

double Kernel(const Settings& settings, double distance) {
  const double d = std::abs(distance), a = settings.cubic;
  if (settings.mode != "cubic") return std::max(1 - d, 0.0);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? ((a * d - 5 * a) * d + 8 * a) * d - 4 * a : 0;
}

int64_t Inside(const Scaling& axis, double place) {
  return place > 0 ? static_cast<int64_t>(std::min(place, static_cast<double>(axis.from - 1))) : 0;
}

Value PickNearest(Emitter& b, const Settings& settings, const Value& x, int64_t axis,
                  const Scaling& scaling) {
  Axes places(b.Reserve({scaling.to}));
  for (int64_t index = 0; index < scaling.to; ++index) {
    places[index] = Inside(scaling, Nearest(settings, scaling, SourceOf(settings, scaling, index)));
  }
  return b.Take(x, axis, b.Vector(std::move(places)));
}

Value Interpolate(Emitter& b, const Settings& settings, const Value& x, int64_t axis,
                  const Scaling& scaling) {
  const double narrowing = settings.antialias ? std::min(scaling.scale, 1.0) : 1;
  const double reach = std::min(std::ceil((settings.mode == "cubic" ? 2 : 1) / narrowing), 0x1p29);
  const int64_t taps = 2 * static_cast<int64_t>(reach);
  const Shape shape = {scaling.to, taps};
  Axes places(b.Reserve(shape));
  std::vector<float> weights(places.size());
  for (int64_t index = 0; index < scaling.to; ++index) {
    const double source = SourceOf(settings, scaling, index);
    double total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double place = std::floor(source) + 1 - reach + static_cast<double>(tap);
      const int64_t inside = places[index * taps + tap] = Inside(scaling, place);
      if (settings.exclude_outside && static_cast<double>(inside) != place) continue;
      total += weights[index * taps + tap] =
          static_cast<float>(Kernel(settings, (place - source) * narrowing));
    }
    for (int64_t tap = 0; tap < taps && total != 0; ++tap)
      weights[index * taps + tap] /= static_cast<float>(total);
  }
  const Value neighbours = b.Take(x, axis, b.Integers(shape, std::move(places)));
  const Value factors = b.Trailing(b.Floats(shape, std::move(weights)), x.rank() - 1 - axis);
  return b.At(b.Total(b.Times(neighbours, factors), {axis + 1}), axis + 1, 0);
}

// For each output along an axis, whether it lies outside the input.
Value Outside(Emitter& b, const Settings& settings, const Scaling& scaling) {
  std::vector<float> outside(b.Reserve({scaling.to}));
  for (int64_t index = 0; index < scaling.to; ++index) {
    const double source = SourceOf(settings, scaling, index);
    outside[index] = source < 0 || source > static_cast<double>(scaling.from - 1) ? 1 : 0;
  }
  return b.Vector(std::move(outside));
}

void SetScale(Scaling& axis, double scale, double size) {
  const bool sound = scale > 0 && size >= 0 && size < 0x1p31;
  if (!sound) Reject("it cannot scale an axis of {} by {}", axis.from, scale);
  axis.scale = scale;
  axis.to = static_cast<int64_t>(size);
}

void FitSizes(const Operation& op, std::vector<Scaling>& all) {
  op.InputShaped(3, {std::ssize(all)});
  const Shape sizes = op.ConstantInts(3);
  const std::string_view policy = op.Text("keep_aspect_ratio_policy", "stretch");
  double common = policy == "not_larger" ? kInfinity : 0;
  for (size_t index = 0; index < all.size(); ++index) {
    Scaling& axis = all[index];
    axis.to = Bounded(sizes[index], 0, "size");
    if (axis.from > 0 && axis.to > 0)
      axis.scale = static_cast<double>(axis.to) / static_cast<double>(axis.from);
    common = policy == "not_larger" ? std::min(common, axis.scale) : std::max(common, axis.scale);
  }
  if (policy == "stretch") return;
  for (Scaling& axis : all)
    SetScale(axis, common, std::round(common * static_cast<double>(axis.from)));
}

std::vector<Scaling> ScalingsOf(const Operation& op, const Settings& settings, const Axes& axes) {
  std::vector<Scaling> all;
  for (const int64_t axis : axes) all.push_back({op.input().size(axis)});
  if (settings.crops() && op.HasInput(1) && op.input(1).size() > 0) {
    op.InputShaped(1, {2 * std::ssize(all)});
    const std::vector<float> region = op.ConstantFloats(1);
    for (size_t index = 0; index < all.size(); ++index) {
      all[index].start = region[index];
      all[index].end = region[all.size() + index];
    }
  }
  if (op.HasInput(3) && op.input(3).size() > 0) {
    FitSizes(op, all);
    return all;
  }
  const std::vector<float> scales =
      op.Has("scales") ? op.Floats("scales") : op.ConstantFloats(op.step.opset < 11 ? 1 : 2);
  if (scales.size() != all.size())
    Reject("it has {} scales for {} axes", scales.size(), all.size());
  for (size_t index = 0; index < all.size(); ++index) {
    SetScale(all[index], scales[index],
             std::floor(scales[index] * static_cast<float>(all[index].from)));
  }
  return all;
}

void Resize(Operation& op) {
  Emitter& b = op.b;
  const Settings settings(op);
  const int64_t rank = op.input().rank();
  const Axes axes = AxisIndices(op.Ints("axes", AxisRange(0, rank)), rank);
  const std::vector<Scaling> all = ScalingsOf(op, settings, axes);
  const bool blends = settings.mode != "nearest", converts = blends && !IsFloat(op.type());
  Value x = converts ? b.Convert(op.array(0), DType::kF32) : op.input(), outside = b.Float(0);
  for (size_t index = 0; index < all.size(); ++index) {
    const Scaling& scaling = all[index];
    if (scaling.scale == 1 && scaling.to == scaling.from && scaling.start == 0 && scaling.end == 1)
      continue;
    x = (blends ? Interpolate : PickNearest)(b, settings, x, axes[index], scaling);
    if (settings.crops())
      outside = b.Plus(outside, b.Trailing(Outside(b, settings, scaling), rank - 1 - axes[index]));
  }
  if (settings.crops()) x = b.Where(b.Equal(outside, 0.0), x, op.Float("extrapolation_value", 0));
  op.Give(converts ? b.Convert({x}, op.type()) : x);
}

constexpr Rule kRules[] = {
    {"Resize", Resize,
     "antialias axes coordinate_transformation_mode=half_pixel|half_pixel_symmetric|"
     "pytorch_half_pixel|align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize "
     "cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller mode=nearest|linear|cubic "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
     Inputs(1, 2, 3)},
    {"Upsample", Resize, "mode=nearest|linear|bilinear scales", Inputs(1)},
};

}  // namespace

std::span<const Rule> ResizeRules() { return kRules; }

}  // namespace rondo::onnx::lowering
