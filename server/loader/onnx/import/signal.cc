// The operators of Fourier transforms.
#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/fourier.h"

namespace rondo::onnx::lowering {
namespace {

void Dft(Operation& op) {
  Emitter& b = op.b;
  const int64_t rank = op.InputFrom(0, 2).rank();
  const int64_t axis = AxisIndex(
      op.HasInput(2) ? op.ConstantInt(2) : op.Int("axis", op.step.opset < 20 ? 1 : -2), rank);
  if (axis == rank - 1) Reject("its axis is that of the real and imaginary parts");
  Value x = b.MoveAxis(op.input(), axis, rank - 2);
  const bool inverse = op.Int("inverse", 0) != 0, onesided = op.Int("onesided", 0) != 0;
  const int64_t size = x.size(rank - 2), natural = inverse && onesided ? 2 * (size - 1) : size;
  const int64_t length = Bounded(op.HasInput(1) ? op.ConstantInt(1) : natural, 1, "length");
  if (inverse && onesided) x = WithMirrors(b, x, length);
  const Transform transform{length, onesided && !inverse ? length / 2 + 1 : length,
                            inverse && onesided ? 1 : 2, inverse};
  op.Give(b.MoveAxis(Transformed(b, x, transform), rank - 2, axis));
}

void Stft(Operation& op) {
  Emitter& b = op.b;
  const Value signal = op.input().rank() == 2 ? b.Trailing(op.input(), 1) : op.InputOf(0, 3);
  const int64_t samples = signal.size(1), step = Bounded(op.ConstantInt(1), 1, "frame_step");
  const int64_t length = Bounded(op.HasInput(3)   ? op.ConstantInt(3)
                                 : op.HasInput(2) ? op.input(2).size()
                                                  : samples,
                                 1, "frame_length");
  if (length > samples) Reject("its signal has {} samples, and a frame has {}", samples, length);
  Value frames = b.Windows(signal, 1, (samples - length) / step + 1, step, length, 1);
  if (op.HasInput(2)) frames = b.Times(frames, b.Trailing(op.InputShaped(2, {length}), 1));
  op.Give(Transformed(b, frames, {length, op.Int("onesided", 1) != 0 ? length / 2 + 1 : length}));
}

constexpr Rule kRules[] = {
    {"DFT", Dft, "axis inverse onesided", Inputs(1, 2)},
    {"STFT", Stft, "onesided", Inputs(1, 3)},
};

}  // namespace

std::span<const Rule> SignalRules() { return kRules; }

}  // namespace rondo::onnx::lowering
