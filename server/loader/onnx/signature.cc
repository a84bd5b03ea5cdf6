#include "server/loader/onnx/signature.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/rewrite.h"
#include "server/model/first_states.h"

namespace rondo::onnx {
namespace {

using Values = google::protobuf::RepeatedPtrField<Value>;
using Sizes = google::protobuf::RepeatedField<uint32_t>;
using Kind = StatePort::Kind;

constexpr int64_t kMaxOverlap = 1 << 20, kMaxFrame = 1 << 20;
constexpr double kMaxStateValues = 1 << 26;  // Of a sequence.

// That axis where its size is open. The first stands in where there are too few, as with lengths.
std::optional<size_t> OpenAxis(const Shape& shape, size_t axis) {
  if (axis >= shape.size()) axis = 0;
  return !shape.empty() && shape[axis] == kAnySize ? std::optional(axis) : std::nullopt;
}

// Takes the value of that name out of `from`.
Result<Value> Claim(Values& from, const std::string& name, std::string_view kind) {
  const auto found = std::ranges::find(from, name, &Value::name);
  if (found == from.end()) {
    const auto quoted = [](const Value& value) { return Quoted(value.name()); };
    return Invalid("the config holds the {} {}; the graph has left {}", kind, Quoted(name),
                   Abridged(from | std::views::transform(quoted)));
  }
  Value claimed = std::move(*found);
  from.erase(found);
  return claimed;
}

// Gives the state its shape for one sequence. `axis` is the batch where it is open.
Result<StatePort> ReadState(const Value& input, Kind kind, const Sizes& given, size_t axis) {
  RONDO_ASSIGN(const Port declared, PortOf(input));
  StatePort state{declared, kind};
  std::ranges::replace(state.shape, kAnySize, 1);
  if (!given.empty()) state.shape.assign(given.begin(), given.end());
  const auto fits = [](int64_t size, int64_t needed) {
    return size > 0 && (needed == kAnySize || size == needed);
  };
  if (!std::ranges::equal(state.shape, declared.shape, fits)) {
    return Invalid("the config gives {} the shape {}; the graph declares {}", Quoted(state.name),
                   ShapeText(state.shape), ShapeText(declared.shape));
  }
  Shape open = declared.shape;
  for (auto [size, own] : std::views::zip(open, state.shape)) size = own == 1 ? size : own;
  state.batch_axis = OpenAxis(open, axis);
  if (const auto first = std::ranges::find(open, kAnySize);
      !state.batch_axis && first != open.end())
    state.batch_axis = first - open.begin();
  return state;
}

Status SetFirst(const v1::StateConfig& pair, StatePort& state) {
  state.first.assign(pair.first().begin(), pair.first().end());
  const auto suits = [&](double value) {
    return IsFloat(state.type) || (value == std::trunc(value) && std::abs(value) < 0x1p53);
  };
  if (std::ssize(state.first) <= Elements(state.shape) && std::ranges::all_of(state.first, suits))
    return {};
  return Invalid(R"(the config's "first" for {} needs at most {} values of {})", Quoted(state.name),
                 Elements(state.shape), Name(state.type));
}

// Takes the states' inputs and outputs out of the graph, and puts them back behind the others.
class StateReader {
 public:
  StateReader(Graph& graph, const v1::ModelConfig& config, Signature& signature)
      : graph_(graph), config_(config), signature_(signature) {}

  Status Take() {
    for (const v1::StateConfig& pair : config_.state()) RONDO_TRY(TakeCarried(pair));
    for (const v1::HeldConfig& held : config_.held())
      RONDO_TRY(TakeInput(held.input(), Kind::kHeld, held.shape(), config_.batch_axis()));
    return {};
  }

  const Values& inputs() const { return inputs_; }

  void PutBack() {
    graph_.mutable_input()->MergeFrom(inputs_);
    graph_.mutable_output()->MergeFrom(outputs_);
  }

 private:
  Status TakeInput(const std::string& name, Kind kind, const Sizes& shape, size_t axis) {
    Value& input = *inputs_.Add();
    RONDO_ASSIGN(input, Claim(*graph_.mutable_input(), name, "input"));
    RONDO_ASSIGN(StatePort state, ReadState(input, kind, shape, axis));
    values_ += std::ranges::fold_left(state.shape, 1.0, std::multiplies());
    if (values_ > kMaxStateValues) {
      return Invalid("with {}, a sequence's state has more than {} values", Quoted(name),
                     kMaxStateValues);
    }
    signature_.states.push_back(std::move(state));
    return {};
  }

  Status TakeCarried(const v1::StateConfig& pair) {
    const size_t axis = pair.has_batch_axis() ? pair.batch_axis() : config_.batch_axis();
    if (pair.has_next() && pair.input().starts_with("rondo/")) AddUnreadInput(pair.input());
    RONDO_TRY(TakeInput(pair.input(), Kind::kCarried, pair.shape(), axis));
    StatePort& state = signature_.states.back();
    if (pair.has_batch_axis() && axis >= state.shape.size()) {
      return Invalid(R"(the state {} has no axis {}; leave its "batchAxis" out)",
                     Quoted(state.name), axis);
    }
    RONDO_TRY(SetFirst(pair, state));
    state.output = pair.output();
    if (pair.has_next()) return FillOutput(pair);
    if (pair.keep_output()) return CopyOutput(pair.output());
    RONDO_ASSIGN(*outputs_.Add(), Claim(*graph_.mutable_output(), pair.output(), "output"));
    return {};
  }

  void AddUnreadInput(const std::string& name) {
    Value& input = *graph_.add_input();
    input.set_name(name);
    Value::TensorType& type = *input.mutable_type()->mutable_tensor_type();
    type.set_elem_type(NumberOf(DType::kI64));
    type.mutable_shape()->add_dim()->set_dim_value(1);
  }

  Status FillOutput(const v1::StateConfig& pair) {
    if (!pair.output().empty() || pair.keep_output())
      return Invalid(R"(the state {} has a "next", so it takes no output)", Quoted(pair.input()));
    const std::string name = Format("rondo/next_state/{}", outputs_.size());
    RONDO_ASSIGN(*outputs_.Add(), AddFilledLike(graph_, *inputs_.rbegin(), pair.next(), name));
    return {};
  }

  Status CopyOutput(const std::string& name) {
    Values all = graph_.output();
    RONDO_ASSIGN(Value copy, Claim(all, name, "output"));
    copy.set_name(Format("rondo/next_state/{}", outputs_.size()));
    Node& node = *graph_.add_node();
    node.set_op_type("Identity");
    node.add_input(name);
    node.add_output(copy.name());
    outputs_.Add(std::move(copy));
    return {};
  }

  Graph& graph_;
  const v1::ModelConfig& config_;
  Signature& signature_;
  Values inputs_, outputs_;
  double values_ = 0;
};

Status AddOverlap(const v1::ModelConfig& config, Signature& signature) {
  const int64_t overlap = config.overlap();
  if (overlap == 0) return {};
  Port& input = signature.inputs[0];
  const std::optional<size_t> batch_axis = OpenAxis(input.shape, config.batch_axis());
  const auto is_row = [&](Shape shape) {
    if (batch_axis) shape[*batch_axis] = 1;
    if (shape.empty() || batch_axis == shape.size() - 1) return false;
    const int64_t last = std::exchange(shape.back(), 1);
    return (last == kAnySize || last > overlap) &&
           std::ranges::all_of(shape, [](int64_t size) { return size == 1; });
  };
  if (signature.inputs.size() != 1 || !IsFloat(input.type) || !is_row(input.shape) ||
      overlap > kMaxOverlap) {
    return Invalid(R"("overlap" needs the graph to have one input left, of floats as )"
                   "[batch, values], with more values than that");
  }
  if (int64_t& last = input.shape.back(); last != kAnySize) last -= overlap;
  signature.states.push_back({{"", input.type, {overlap}},
                              Kind::kOverlap,
                              batch_axis.transform([](size_t) { return size_t{0}; })});
  return {};
}

const std::string& NameOfSize(const Value& value, size_t axis) {
  return value.type().tensor_type().shape().dim(static_cast<int>(axis)).dim_param();
}

// An open size of an input that the file calls as it does a state's batch.
std::optional<Signature::Axis> FindNamedBatch(const Values& inputs, const Values& states,
                                              const Signature& signature) {
  for (const auto& [value, state] : std::views::zip(states, signature.states)) {
    if (!state.batch_axis || NameOfSize(value, *state.batch_axis).empty()) continue;
    for (size_t input = 0; input < signature.inputs.size(); ++input) {
      for (size_t axis = 0; axis < signature.inputs[input].shape.size(); ++axis) {
        if (NameOfSize(inputs[static_cast<int>(input)], axis) ==
            NameOfSize(value, *state.batch_axis))
          return Signature::Axis{input, axis};
      }
    }
  }
  return std::nullopt;
}

std::optional<Signature::Axis> FindBatch(const Values& inputs, const Values& states,
                                         const v1::ModelConfig& config,
                                         const Signature& signature) {
  const auto grows = [](const StatePort& state) { return state.batch_axis.has_value(); };
  const bool configured = config.batch_axis() > 0 && !signature.states.empty();
  if (!configured && std::ranges::none_of(signature.states, grows)) return std::nullopt;
  const auto named = FindNamedBatch(inputs, states, signature);
  if (named && config.batch_axis() == 0 && config.overlap() == 0) return named;
  for (size_t input = 0; input < signature.inputs.size(); ++input) {
    if (const auto axis = OpenAxis(signature.inputs[input].shape, config.batch_axis()))
      return Signature::Axis{input, *axis};
  }
  return std::nullopt;
}

Status SetFrame(const v1::ModelConfig& config, Signature& signature) {
  signature.frame = config.frame();
  if (signature.frame == 0) return {};
  const Port& input = signature.inputs[0];
  if (signature.states.empty() || signature.inputs.size() != 1 || !IsFloat(input.type) ||
      input.shape.empty()) {
    return Invalid(R"("frame" needs a "state" or an "overlap", and the graph to have one input )"
                   "left, an array of floats");
  }
  if (signature.frame <= kMaxFrame && signature.StepShape(signature.frame)) return {};
  return Invalid(R"(the config's "frame" is {}; it needs to be the values of one caller's {} {}, )"
                 "and {} at most",
                 signature.frame, Quoted(input.name), ShapeText(input.shape), kMaxFrame);
}

// The values in one row of a port, whose only open size is then its batch. Otherwise zero.
int64_t RowSize(const Port& port, bool batched) {
  const int64_t open = std::ranges::count(port.shape, kAnySize);
  return open == int64_t{batched} ? std::abs(Elements(port.shape)) : 0;
}

void SetWidths(const v1::ModelConfig& config, Signature& signature) {
  const bool batched = OpenAxis(signature.inputs[0].shape, config.batch_axis()).has_value();
  if (signature.inputs.size() == 1) signature.input_size = RowSize(signature.inputs[0], batched);
  if (signature.frame > 0) signature.input_size = signature.frame;
  const auto sizes = signature.outputs | std::views::transform(std::bind_back(RowSize, batched));
  if (!std::ranges::contains(sizes, 0))
    signature.output_size = std::ranges::fold_left(sizes, int64_t{0}, std::plus());
}

}  // namespace

Result<Signature> ReadSignature(Model& file, const v1::ModelConfig& config) {
  Graph& graph = *file.mutable_graph();
  Signature signature;
  StateReader states(graph, config, signature);
  RONDO_TRY(states.Take());
  if (graph.input().empty()) return Invalid("the graph has no input left for a client to send");
  for (const Value& input : graph.input()) {
    RONDO_ASSIGN(signature.inputs.emplace_back(), PortOf(input));
  }
  for (const Value& output : graph.output()) signature.outputs.push_back({output.name()});
  const auto lacks_axis = [&](const Port& port) {
    return config.batch_axis() >= port.shape.size();
  };
  if (config.batch_axis() > 0 && std::ranges::all_of(signature.inputs, lacks_axis)) {
    return Invalid(R"(the config's "batchAxis" is {}, and no input has that axis)",
                   config.batch_axis());
  }
  RONDO_TRY(AddOverlap(config, signature));
  signature.batch_axis = FindBatch(graph.input(), states.inputs(), config, signature);
  RONDO_TRY(SetFrame(config, signature));
  signature.first_state = ConfiguredFirstState(signature);
  states.PutBack();
  return signature;
}

Status SetOutputs(const Graph& declared, std::span<const Shape> inferred,
                  const v1::ModelConfig& config, Signature& signature) {
  for (auto [port, known] : std::views::zip(signature.outputs, inferred)) {
    RONDO_ASSIGN(port,
                 PortOf(*std::ranges::find(declared.output(), port.name, &Value::name), known));
    if (!known.empty() && known.size() != port.shape.size()) port.shape = known;
    for (auto [size, own] : std::views::zip(port.shape, known)) size = own >= 0 ? own : size;
  }
  SetWidths(config, signature);
  return {};
}

}  // namespace rondo::onnx
