// Calls whose tensors are x and y. For a graph, a row of x is its only input, and a row of y its
// outputs side by side.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/call.h"
#include "server/model/widths.h"

namespace rondo {
namespace {

using Axes = std::span<const std::string_view>;

// Such a width costs the client nothing, and the graph is compiled for it.
constexpr int64_t kMostEmptyWidth = 1 << 18;
constexpr std::string_view kScaleRemedy =
    "convert them as in its training, which for int16 audio is usually x / 32768";

// Ends the error for an x that is one sequence, with no axis for the batch.
std::string BatchAxisRemedy(const TensorView& x, Axes axes) {
  Shape shape = x.shape;
  shape.insert(shape.begin() + (axes[0] == "batch" ? 0 : 1), 1);
  return Format("; give one sequence a batch of 1, as {}", ShapeText(shape));
}

Status AddGraphX(const Model& model, const TensorView& x, Axes axes, Call& call) {
  RONDO_TRY(CheckHasSequences(model));
  if (model.pipeline) {
    return Fail(Code::kFailedPrecondition,
                R"(model {} is a pipeline, so it takes x only in a stream; send a whole recording )"
                R"(by the name "audio")",
                Quoted(model.name));
  }
  if (model.signature.inputs.size() > 1) {
    return Fail(Code::kFailedPrecondition,
                "model {} is a graph with several inputs, so it takes no x; send them by name",
                Quoted(model.name));
  }
  const Port& input = model.signature.inputs[0];
  const bool floats = IsFloat(input.type);
  if (floats && !IsFloat(x.type)) {
    return Invalid("x holds integers; model {} needs floats for its input {}: {}",
                   Quoted(model.name), Quoted(input.name), kScaleRemedy);
  }
  // Where a step is one integer, as a token id is, x needs no axis for it.
  const bool has_values = floats || x.shape.size() > axes.size();
  const bool fits = IsFloat(x.type) == floats && x.shape.size() == axes.size() + has_values;
  const auto shape =
      fits ? model.signature.StepShape(has_values ? x.shape.back() : 1) : std::nullopt;
  if (!shape) {
    return Invalid(
        "x is {} {}; model {} needs {} [{}, values], where a step is one row of its input {} {}{}",
        IsFloat(x.type) ? "floats" : "integers", ShapeText(x.shape), Quoted(model.name),
        floats ? "floats" : "integers", Join(axes), Quoted(input.name), ShapeText(input.shape),
        x.shape.size() == 2 && axes.size() == 2 ? BatchAxisRemedy(x, axes) : "");
  }
  if (x.bytes.empty() && Elements(*shape) > kMostEmptyWidth && *shape != input.shape) {
    return Invalid("x has shape {}, with no steps; model {} takes a width past {} only with steps",
                   ShapeText(x.shape), Quoted(model.name), kMostEmptyWidth);
  }
  call.inputs[input.name] = x;
  call.step_shapes = {*shape};
  return CheckWidth(model, call, {});
}

Status AddStackX(const Model& model, const TensorView& x, Axes axes, Call& call) {
  const bool embeds = model.stack().embedding.has_value();
  const int64_t width = model.signature.input_size;
  if (IsFloat(x.type) && (x.shape.size() != axes.size() + 1 || x.shape.back() != width)) {
    return Invalid("x has shape {}; model {} needs [{}, {}]{}{}", ShapeText(x.shape),
                   Quoted(model.name), Join(axes), width,
                   embeds ? ", or token ids of an integer type" : "",
                   x.shape.size() == 2 && x.shape[1] == width ? BatchAxisRemedy(x, axes) : "");
  }
  if (!IsFloat(x.type) && !embeds) {
    return Invalid("x holds integers; model {} has no embedding, so it needs floats: {}",
                   Quoted(model.name), kScaleRemedy);
  }
  if (!IsFloat(x.type) && (!IsIndex(x.type) || x.shape.size() != axes.size())) {
    return Invalid("x has shape {}; model {} needs token ids as [{}], in i32 or i64{}",
                   ShapeText(x.shape), Quoted(model.name), Join(axes),
                   x.shape.size() == 1 ? BatchAxisRemedy(x, axes) : "");
  }
  call.inputs["x"] = x;
  return {};
}

// A call with no rows of an x that has `axes` before its width.
Result<Call> CallOfX(const Model& model, const TensorView& x, Axes axes, const CallLimits& limits) {
  Call call = Call::WithoutSteps(model, limits);
  RONDO_TRY((model.is_stack() ? AddStackX : AddGraphX)(model, x, axes, call));
  call.leading = x.shape | std::views::take(axes.size()) | std::ranges::to<Shape>();
  call.token_ids = !IsFloat(x.type);
  call.reply_type = call.token_ids ? DType::kF32 : x.type;
  call.bytes = std::ssize(x.bytes);
  return call;
}

Shape ShapeOfY(const Model& model, const Call& call, int64_t rows) {
  Shape shape = model.signature.last_step ? Shape{rows} : call.leading;
  shape.push_back(model.signature.output_size);
  return shape;
}

// Checks the rest of a request, once its x fits.
class PaddedChecker {
 public:
  PaddedChecker(const Model& model, const Request& request, const CallLimits& limits, Call& call)
      : model_(model),
        request_(request),
        limits_(limits),
        call_(call),
        batch_(call.leading[request.batch_first ? 0 : 1]) {}

  Status Check() {
    RONDO_TRY(CheckSizes());
    RONDO_TRY(call_.SetLengths(request_.lengths, call_.steps, batch_));
    for (int64_t row = 0; row < batch_ && !request_.x.bytes.empty(); ++row) {
      RONDO_TRY(call_.CheckTokenIds(model_, row, call_.Position(row, 0), call_.stride(),
                                    call_.lengths[row]));
    }
    RONDO_TRY(AddOtherInputs());
    RONDO_TRY(ChooseOutputs());
    call_.bytes += call_.ReplyBytes();
    return CheckReplyBytes(call_.ReplyBytes(), limits_);
  }

 private:
  Status CheckSizes() {
    call_.steps = call_.leading[request_.batch_first ? 1 : 0];
    if (call_.steps > limits_.steps) {
      return Fail(Code::kResourceExhausted, "x has {} steps; the limit is {} (--max-steps)",
                  call_.steps, limits_.steps);
    }
    if (batch_ > limits_.batch) {
      return Fail(Code::kResourceExhausted, "x has a batch of {}; the limit is {} (--max-batch)",
                  batch_, limits_.batch);
    }
    return {};
  }

  Status AddOtherInputs() {
    RONDO_TRY(CheckState(model_, "h0", request_.h0, batch_, 0));
    RONDO_TRY(CheckState(model_, "c0", request_.c0, batch_, 1));
    RONDO_TRY(CheckState(model_, "dhn", request_.dhn, batch_, 0));
    RONDO_TRY(CheckState(model_, "dcn", request_.dcn, batch_, 1));
    RONDO_TRY(
        CheckFloats(model_, "dy", request_.dy, ShapeOfY(model_, call_, batch_), "the shape of y"));
    for (const StatePort& state : model_.signature.states) {
      if (state.kind != StatePort::Kind::kHeld) continue;
      return Invalid("model {} holds the input {}, which x cannot give; open a sequence with it",
                     Quoted(model_.name), Quoted(state.name));
    }
    for (const auto& [port, tensor] : {std::pair("h0", &request_.h0),
                                       {"c0", &request_.c0},
                                       {"dy", &request_.dy},
                                       {"dhn", &request_.dhn},
                                       {"dcn", &request_.dcn},
                                       {"targets", &request_.targets}}) {
      if (!*tensor) continue;
      call_.inputs[port] = **tensor;
      call_.bytes += std::ssize((*tensor)->bytes);
    }
    call_.gives_state = request_.h0 || request_.c0;
    return {};
  }

  std::map<std::string, Shape> AllOutputs() const {
    const bool forward = request_.pass == Pass::kForward;
    std::map<std::string, Shape> all;
    if (forward) {
      all["y"] = ShapeOfY(model_, call_, batch_);
    } else {
      all = model_.stack().ParameterGradients();
      all["dx"] = {call_.leading[0], call_.leading[1], model_.signature.input_size};
    }
    if (!model_.is_stack()) return all;
    const std::array names = {forward ? "hn" : "dh0", forward ? "cn" : "dc0"};
    for (const auto& [name, state] : std::views::zip(names, model_.signature.states))
      all[name] = {state.shape[0], batch_, state.shape[1]};
    return all;
  }

  Status ChooseOutputs() {
    std::map<std::string, Shape> all = AllOutputs();
    for (const std::string_view wanted : request_.gradients) {
      const std::string name(wanted);
      if (!all.contains(name)) {
        return Invalid("model {} has no gradient {}; it has {}", Quoted(model_.name), Quoted(name),
                       Abridged(model_.stack().GradientNames()));
      }
      call_.outputs[name] = all[name];
    }
    if (request_.gradients.empty()) call_.outputs = std::move(all);
    call_.weight_gradients = std::ranges::any_of(
        call_.outputs, [](auto& output) { return output.first.starts_with(GradientName("")); });
    return {};
  }

  const Model& model_;
  const Request& request_;
  const CallLimits& limits_;
  Call& call_;
  const int64_t batch_;
};

}  // namespace

Result<Call> Call::Check(const Model& model, const Request& request, const CallLimits& limits) {
  std::array<std::string_view, 2> axes = {"steps", "batch"};
  if (request.batch_first) std::swap(axes[0], axes[1]);
  RONDO_ASSIGN(Call call, CallOfX(model, request.x, axes, limits));
  call.pass = request.pass;
  call.batch_first = request.batch_first;
  call.rows_fail_alone = false;
  if (request.f32_reply) call.reply_type = DType::kF32;
  RONDO_TRY(PaddedChecker(model, request, limits, call).Check());
  return call;
}

Result<Call> Call::CheckChunks(const Model& model, const TensorView& x, int64_t chunks,
                               const CallLimits& limits) {
  RONDO_ASSIGN(Call call, CallOfX(model, x, std::array<std::string_view, 1>{"steps"}, limits));
  call.outputs["y"] = ShapeOfY(model, call, chunks);
  call.bytes += call.ReplyBytes();
  return call;
}

}  // namespace rondo
