#include "server/runtime/streams/frames.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

constexpr int64_t kValueBytes = SizeOf(DType::kF32);

// The loader has made sure that there is one.
Shape FrameShape(const Signature& signature) {
  return signature.StepShape(signature.frame).value_or(Shape());
}

// Values follow each other in time only along the frame's first axis that has several. Any other
// size would be a batch, or channels that joining would mix.
Result<int64_t> NamedWidth(const Model& model, const TensorView& tensor, int64_t rows) {
  Shape row = tensor.shape;
  if (!row.empty()) row[0] /= rows;
  Port port = model.signature.inputs[0];
  port.shape = FrameShape(model.signature);
  const auto axis = std::ranges::find_if(port.shape, [](int64_t size) { return size > 1; });
  (axis == port.shape.end() ? port.shape.back() : *axis) = kAnySize;
  if (IsFloat(tensor.type) && Fits(row, port)) return Elements(row);
  return Invalid(
      "{} is {} {} for {} step{}; model {} needs floats {} for each, where -1 is any size",
      Quoted(port.name), Name(tensor.type), ShapeText(tensor.shape), rows, rows == 1 ? "" : "s",
      Quoted(model.name), ShapeText(port.shape));
}

// Appends the frames that `given` completes, and returns how many those are.
int64_t Append(std::string_view given, DType type, int64_t frame, Remainder& remainder,
               std::string& frames) {
  const int64_t begin = std::ssize(frames), values = std::ssize(given) / SizeOf(type);
  if (remainder) frames += remainder->bytes();
  const size_t kept = frames.size();
  frames.resize(kept + values * kValueBytes);
  if (values > 0) Convert(given.data(), type, &frames[kept], DType::kF32, values);
  const int64_t count = (std::ssize(frames) - begin) / (frame * kValueBytes);
  const size_t end = begin + count * frame * kValueBytes;
  const std::string_view rest = std::string_view(frames).substr(end);
  const TensorView left{DType::kF32, {std::ssize(rest) / kValueBytes}, rest};
  remainder = rest.empty() ? nullptr : std::make_shared<const Leftover>(left.ToFloats());
  frames.resize(end);
  return count;
}

Result<Frames> Cut(const TensorView& given, std::span<const int64_t> lengths, Shape step,
                   std::span<Remainder> remainders, const CallLimits& limits) {
  int64_t bytes = Elements(given.shape) * kValueBytes;
  for (const Remainder& remainder : remainders)
    bytes += remainder ? std::ssize(remainder->bytes()) : 0;
  // Twice, since 16-bit values grow. Forks can make far more of a small message.
  if (bytes / 2 > limits.message_bytes) {
    return Fail(Code::kResourceExhausted,
                "the chunks would have {} bytes with their remainders; the limit is twice {} "
                "(--max-message-bytes)",
                bytes, limits.message_bytes);
  }
  const int64_t rows = std::ranges::fold_left(lengths, int64_t{0}, std::plus());
  const size_t row_bytes = given.bytes.size() / std::max<int64_t>(rows, 1);
  const int64_t frame = Elements(step);
  Frames frames{{DType::kF32, std::move(step)}, std::vector<int64_t>(lengths.size())};
  frames.values.bytes.reserve(bytes);
  std::string_view rest = given.bytes;
  for (auto [length, remainder, count] : std::views::zip(lengths, remainders, frames.counts)) {
    count = Append(rest.substr(0, length * row_bytes), given.type, frame, remainder,
                   frames.values.bytes);
    rest.remove_prefix(length * row_bytes);
    if (count <= limits.steps) continue;
    return Fail(Code::kResourceExhausted, "a chunk has {} frames; the limit is {} (--max-steps)",
                count, limits.steps);
  }
  Shape& shape = frames.values.shape;
  shape.insert(shape.begin(), std::ssize(frames.values.bytes) / (frame * kValueBytes));
  return frames;
}

}  // namespace

Result<int64_t> RowWidth(const Model& model, const StreamMessage& message) {
  if (const std::optional<TensorView>& x = message.x) {
    if (IsFloat(x->type) && x->shape.size() <= 2) return x->shape.size() == 2 ? x->shape[1] : 1;
    return Invalid("x is {} {}; model {} needs floats, as [values] or [rows, values]{}",
                   IsFloat(x->type) ? "floats" : "integers", ShapeText(x->shape),
                   Quoted(model.name),
                   IsFloat(x->type) ? "" : "; int16 audio usually becomes x / 32768");
  }
  const NamedViews inputs = message.inputs.value_or(NamedViews());
  const std::string& name = model.signature.inputs[0].name;
  if (inputs.size() == 1 && inputs.contains(name))
    return NamedWidth(model, inputs.at(name), message.steps());
  return Invalid("the chunks have {}; model {} takes {} alone",
                 Abridged(inputs | std::views::keys | std::views::transform(Quoted)),
                 Quoted(model.name), Quoted(name));
}

Result<Frames> CutChunks(const Model& model, const StreamMessage& message,
                         std::span<Remainder> remainders, const CallLimits& limits) {
  if (message.inputs) {
    return Cut(message.inputs->begin()->second, message.lengths, FrameShape(model.signature),
               remainders, limits);
  }
  return Cut(message.x.value_or(TensorView()), message.lengths, {model.signature.frame}, remainders,
             limits);
}

Result<Call> CheckFramedRequest(const Model& model, NamedViews inputs,
                                std::vector<std::string> wanted, Call::Place place,
                                Remainder& remainder, const CallLimits& limits) {
  const Port& port = model.signature.inputs[0];
  const auto found = inputs.find(port.name);
  if (found == inputs.end()) return Call::CheckNamed(model, inputs, wanted, place, limits);
  RONDO_TRY(NamedWidth(model, found->second, 1));
  const Shape step = FrameShape(model.signature);
  const int64_t rows = 1;
  RONDO_ASSIGN(Frames frames, Cut(found->second, {&rows, 1}, step, {&remainder, 1}, limits));
  found->second.shape = step;
  RONDO_ASSIGN(Call call, Call::CheckNamed(model, inputs, std::move(wanted), place, limits));
  if (!call.owned) call.owned = std::make_shared<NamedTensors>();
  call.inputs[port.name] = ((*call.owned)["frames"] = std::move(frames.values)).view();
  call.leading = call.lengths = frames.counts;
  call.steps = call.tokens = frames.counts[0];
  for (Shape& shape : call.outputs | std::views::values) shape.insert(shape.begin(), call.steps);
  call.bytes += std::ssize(call.inputs[port.name].bytes) + call.ReplyBytes();
  return call;
}

}  // namespace rondo
