#include "server/model/call.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"

namespace rondo {
namespace {

// What a reply needs for a tensor besides its bytes and name, at most.
constexpr int64_t kTensorOverhead = 64;

}  // namespace

Call Call::WithoutSteps(const Model& model, const CallLimits& limits) {
  return {.rows_fail_alone = true,
          .first_state = model.signature.first_state,
          .reply_limit = limits.message_bytes,
          .work = model.work};
}

Status Call::SetLengths(const std::optional<TensorView>& given, int64_t padded_steps,
                        int64_t rows) {
  if (given && (!IsIndex(given->type) || given->shape != Shape{rows})) {
    return Invalid("lengths is {} {}; it needs to be i32 or i64 [{}], for the batch of x ({})",
                   Name(given->type), ShapeText(given->shape), rows,
                   batch_first ? "batch, steps" : "steps, batch");
  }
  steps = padded_steps;
  lengths = given ? given->ToIntegers() : std::vector(rows, steps);
  for (const auto [row, length] : std::views::enumerate(lengths)) {
    if (length < 0 || length > steps) {
      return Invalid("lengths[{}] is {}; it needs to be from 0 to {}, the steps of x", row, length,
                     steps);
    }
    tokens += length;
  }
  return {};
}

void Call::AddRow(const StreamRow& row, int64_t length) {
  stream_rows.push_back(row);
  lengths.push_back(length);
  steps = std::max(steps, length);
  tokens += length;
}

Status Call::CheckTokenIds(const Model& model, int64_t row, int64_t first, int64_t stride,
                           int64_t length) const {
  if (!token_ids || !model.is_stack()) return {};
  const TensorView& x = *input("x");
  const std::optional<Parameter>& table = model.stack().embedding;
  const int64_t count = table ? table->extent.rows : 0;
  for (int64_t step = 0; step < length; ++step) {
    const int64_t id = x.IntegerAt(first + step * stride);
    if (id >= 0 && id < count) continue;
    return Invalid("x has token id {} at step {} of row {}; model {} has ids from 0 to {}", id,
                   step, row, Quoted(model.name), count - 1);
  }
  return {};
}

const TensorView* Call::input(std::string_view port) const {
  const auto found = inputs.find(port);
  return found == inputs.end() ? nullptr : &found->second;
}

int64_t Call::ReplyBytes() const {
  int64_t total = 0;
  for (const auto& [name, shape] : outputs)
    total += Elements(shape) * SizeOf(reply_type) + std::ssize(name) + kTensorOverhead;
  return total;
}

StreamRow Call::RowAt(int64_t row) const {
  StreamRow own = stream_rows.empty() ? StreamRow() : stream_rows[row];
  if (own.from == StreamRow::kNoSlot && own.given.empty()) own.given = first_state;
  return own;
}

Status CheckHasSequences(const Model& model) {
  if (model.signature.states.empty()) {
    return Fail(Code::kFailedPrecondition,
                "model {} is a graph with no state in its config, so it takes no steps{}; send its "
                "own inputs to ModelInfer, or see what `rondo models` suggests for its config",
                Quoted(model.name),
                model.no_streams_reason.empty() ? "" : ": " + model.no_streams_reason);
  }
  if (!model.is_stack() || model.stack().spec.directions == 1) return {};
  return Fail(Code::kFailedPrecondition,
              "model {} is bidirectional, so it needs a whole sequence in one call",
              Quoted(model.name));
}

Status CheckHasGradients(const Model& model) {
  if (model.precision == DType::kI8) {
    return Fail(Code::kFailedPrecondition,
                "model {} is in int8, and so runs forward only; for gradients, serve its file "
                "under another name and precision too",
                Quoted(model.name));
  }
  if (model.is_stack() || model.differentiable) return {};
  return Fail(Code::kFailedPrecondition,
              "model {} runs on ONNX Runtime, and so forward only, because {}", Quoted(model.name),
              model.engine_reason);
}

Status CheckFloats(const Model& model, std::string_view name,
                   const std::optional<TensorView>& tensor, const Shape& needed,
                   std::string_view meaning) {
  if (!tensor) return {};
  if (!IsFloat(tensor->type)) {
    return Invalid("{} has type {}; it needs f32, f16, bf16 or f64", name, Name(tensor->type));
  }
  if (tensor->shape == needed) return {};
  return Invalid("{} has shape {}; model {} needs {} ({})", name, ShapeText(tensor->shape),
                 Quoted(model.name), ShapeText(needed), meaning);
}

Status CheckState(const Model& model, std::string_view name, const std::optional<TensorView>& state,
                  int64_t batch, size_t index) {
  if (!state) return {};
  if (!model.is_stack()) {
    return Invalid("model {} is a graph, whose states have their own names; leave {} out",
                   Quoted(model.name), name);
  }
  if (index >= model.signature.states.size()) {
    return Invalid("{} is for an LSTM's cell state; model {} is a {}, so leave it out", name,
                   Quoted(model.name), Name(model.stack().spec.cell));
  }
  const Shape& own = model.signature.states[index].shape;
  return CheckFloats(model, name, state, {own[0], batch, own[1]},
                     "layers x directions, batch, hidden");
}

Status CheckReplyBytes(int64_t bytes, const CallLimits& limits) {
  if (bytes <= limits.message_bytes) return {};
  return Fail(Code::kResourceExhausted,
              "the reply would have {} bytes; the limit is {} (--max-message-bytes)", bytes,
              limits.message_bytes);
}

}  // namespace rondo
