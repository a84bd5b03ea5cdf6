// Plays the rows of a file's x as live sequences, and puts the outputs together as Forward gives
// them.
#include <algorithm>
#include <print>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "client/cli/input_files.h"
#include "client/cli/playback.h"
#include "client/cli/tensor_files.h"
#include "proto/translate.h"

namespace rondo::cli {
namespace {

// Rows `first` to `first + count` of a state [layers, batch, width].
Tensor StateRows(const TensorView& state, int64_t first, int64_t count) {
  Tensor rows{state.type, {state.shape[0], count, state.shape[2]}};
  const int64_t bytes = state.shape[2] * SizeOf(state.type);
  for (int64_t layer = 0; layer < state.shape[0]; ++layer) {
    rows.bytes += state.bytes.substr((layer * state.shape[1] + first) * bytes, count * bytes);
  }
  return rows;
}

// The file's rows, checked as far as cutting them up needs. The server checks the rest.
struct Rows {
  static Result<Rows> Of(Inputs inputs) {
    const TensorView& x = inputs.x;
    if (x.shape.size() != (IsFloat(x.type) ? 3 : 2)) {
      return Invalid(
          "x has shape {}; it needs floats [steps, batch, inputs], or token ids "
          "[steps, batch]",
          ShapeText(x.shape));
    }
    const int64_t steps = x.shape[inputs.batch_first ? 1 : 0];
    const int64_t batch = x.shape[inputs.batch_first ? 0 : 1];
    if (x.bytes.empty() && std::max(steps, batch) > 1 << 20) return Invalid("x has no values");
    RONDO_ASSIGN(std::vector<int64_t> lengths, ReadLengths(inputs.lengths, steps, batch));
    for (const auto& [name, state] : {std::pair("h0", inputs.h0), {"c0", inputs.c0}}) {
      if (!state || (state->shape.size() == 3 && state->shape[1] == batch)) continue;
      return Invalid("{} has shape {}; it needs [layers, {}, hidden]", name,
                     ShapeText(state->shape), batch);
    }
    return Rows{std::move(inputs), steps, batch, std::move(lengths)};
  }

  // Where a step of a row lies in x.
  int64_t Position(int64_t row, int64_t step) const {
    return inputs.batch_first ? row * steps + step : step * batch + row;
  }

  // Appends some steps of a row to a stream's x.
  void Append(int64_t row, int64_t first, int64_t count, Tensor& x) const {
    const int64_t bytes = (x.shape.size() == 2 ? x.shape[1] : 1) * SizeOf(x.type);
    for (int64_t step = first; step < first + count; ++step) {
      x.bytes += inputs.x.bytes.substr(Position(row, step) * bytes, bytes);
    }
    x.shape[0] += count;
  }

  Inputs inputs;
  int64_t steps = 0, batch = 0;
  std::vector<int64_t> lengths;
};

// A graph's step is one call of it, so each chunk of a row becomes one step of all its values.
Result<NamedTensors> ChunksAsSteps(NamedTensors in, const FileCall& call, int64_t chunk) {
  Tensor& x = in["x"];
  if (x.shape.size() == 2) x.shape.push_back(1);
  RONDO_ASSIGN(Rows rows, Rows::Of(InputsOf(in, call)));
  for (int64_t& length : rows.lengths) {
    if (length % chunk != 0) {
      return Invalid(
          "a row has {} steps; for a graph, --chunk {} is one call's input, so it needs whole "
          "chunks",
          length, chunk);
    }
    length /= chunk;
  }
  const int64_t calls = rows.steps / chunk;
  Tensor joined{x.type, {0, x.shape[2]}};
  for (int64_t at = 0; at < calls * rows.batch; ++at) {
    const auto [row, step] = call.batch_first ? std::pair(at / calls, at % calls)
                                              : std::pair(at % rows.batch, at / rows.batch);
    rows.Append(row, step * chunk, chunk, joined);
  }
  joined.shape = {calls, rows.batch, chunk * x.shape[2]};
  if (call.batch_first) std::swap(joined.shape[0], joined.shape[1]);
  in["lengths"] = Tensor::FromIntegers({rows.batch}, rows.lengths);
  x = std::move(joined);
  return in;
}

// A graph's x with two axes is single values of several sequences. Unless --chunk gathers those,
// it is more likely to be one sequence's features.
Status CheckNotFeatures(const v1::ModelInfo& model, const Tensor& x, const FileCall& call,
                        int64_t chunk) {
  if (model.engine() != "graph" || !IsFloat(x.type) || x.shape.size() != 2 || chunk > 1 ||
      model.input_size() == 1 || x.shape[call.batch_first ? 0 : 1] == 1) {
    return {};
  }
  Shape one = x.shape;
  one.insert(one.begin() + (call.batch_first ? 0 : 1), 1);
  return Invalid(
      "x has shape {}; it needs [{}, values], so give one sequence a batch of 1, as {}, or for "
      "sequences of single values give --chunk",
      ShapeText(x.shape), call.batch_first ? "batch, steps" : "steps, batch", ShapeText(one));
}

// Takes out of a causal model's file what its sequences take once, where the rest is a plain x.
Result<NamedTensors> TakeFirstInputs(const v1::ModelInfo& model, const FileCall& call,
                                     NamedTensors& file) {
  NamedTensors taken;
  const auto x = file.find("x");
  if (!IsCausal(model) || x == file.end()) return taken;
  const Shape& axes = x->second.shape;
  if (axes.size() != (IsFloat(x->second.type) ? 3 : 2)) return taken;
  const int64_t batch = axes[call.batch_first ? 0 : 1];
  for (const auto* ports : {&model.held(), &model.states()}) {
    for (const v1::TensorInfo& port : *ports) {
      if (!file.contains(port.name())) continue;
      Tensor& tensor = taken[port.name()] = std::move(file.extract(port.name()).mapped());
      Shape rows = {batch}, joined(port.shape().begin(), port.shape().end());
      rows.insert(rows.end(), joined.begin(), joined.end());
      if (joined.empty()) joined = {1};
      const bool has_own_batch = joined[0] == 1;
      joined[0] *= batch;
      if (tensor.shape != rows && (!has_own_batch || tensor.shape != joined)) {
        return Invalid("{} has shape {}; it needs {}, for the sequences of x", Quoted(port.name()),
                       ShapeText(tensor.shape), ShapeText(has_own_batch ? joined : rows));
      }
      tensor.shape = std::move(joined);
    }
  }
  return taken;
}

class RowsRecording final : public Recording {
 public:
  RowsRecording(const Rows& rows, const NamedTensors& first_inputs, const v1::ModelInfo& model)
      : rows_(rows),
        first_inputs_(first_inputs),
        model_(model),
        places_(model, rows.batch, rows.steps, rows.inputs.x.shape.back(),
                rows.inputs.batch_first) {
    const DType type = IsFloat(rows.inputs.x.type) ? rows.inputs.x.type : DType::kF32;
    Shape y = {rows.batch, model.output_size()};
    if (!model.last_step())
      y.insert(y.begin() + (rows.inputs.batch_first ? 1 : 0), places_.steps());
    tensors_["y"] = Tensor::Zeros(type, std::move(y));
    if (model.engine() == "graph") return;
    const int64_t h = model.projection_size() > 0 ? model.projection_size() : model.hidden_size();
    tensors_["hn"] = Tensor::Zeros(type, {model.layers(), rows.batch, h});
    if (model.cell() == "lstm") {
      tensors_["cn"] = Tensor::Zeros(type, {model.layers(), rows.batch, model.hidden_size()});
    }
  }

  const std::vector<int64_t>& lengths() const override { return rows_.lengths; }
  const OutputPlaces& places() const override { return places_; }
  const NamedTensors& outputs() const override { return tensors_; }

  void Fill(const Window& window, StreamRequest request,
            const std::function<void(const StreamRequest&)>& send) const override {
    const Inputs& inputs = rows_.inputs;
    Tensor x{inputs.x.type, {inputs.x.shape.begin() + 1, inputs.x.shape.end()}};
    x.shape[0] = 0;
    for (const auto [id, length] : request.chunks) {
      rows_.Append(static_cast<int64_t>(id), window.first, length, x);
    }
    const auto own = [&](const TensorView& state) {
      return StateRows(state, window.begin, window.end - window.begin);
    };
    const std::optional<Tensor> h0 = window.first == 0 ? inputs.h0.transform(own) : std::nullopt;
    const std::optional<Tensor> c0 = window.first == 0 ? inputs.c0.transform(own) : std::nullopt;
    request.h0 = h0.transform(&Tensor::view);
    request.c0 = c0.transform(&Tensor::view);
    request.x = x.view();
    for (const auto& [name, all] : first_inputs_) {
      if (window.first > 0) break;
      const size_t bytes = all.bytes.size() / rows_.batch;
      TensorView& own_rows = request.first_inputs[name] = all.view();
      own_rows.shape[0] = all.shape[0] / rows_.batch * (window.end - window.begin);
      own_rows.bytes =
          own_rows.bytes.substr(window.begin * bytes, (window.end - window.begin) * bytes);
    }
    if (model_.engine() != "graph") request.exports = request.closes;  // For hn and cn.
    send(request);
  }

  Status Place(const std::vector<StreamRequest::Chunk>& chunks, const StreamReply& reply) override {
    RONDO_ASSIGN(std::vector<int64_t> places, places_.Next(chunks, reply));
    if (model_.last_step()) {
      places.resize(chunks.size());
      std::ranges::transform(chunks, places.begin(), &StreamRequest::Chunk::id);
    }
    RONDO_TRY(PlaceY(places, reply.y));
    if (model_.engine() == "graph") return {};
    for (const auto& [id, snapshot] : reply.snapshots) RONDO_TRY(PlaceLastState(id, snapshot));
    return {};
  }

 private:
  Status PlaceY(const std::vector<int64_t>& places, const std::optional<Tensor>& given) {
    Tensor& y = tensors_["y"];
    if (given && !sized_ && model_.engine() == "graph" && y.shape[2] != given->shape.at(1))
      y = Tensor::Zeros(y.type, {y.shape[0], y.shape[1], given->shape.at(1)});
    sized_ |= !places.empty();
    const size_t bytes = y.shape.back() * SizeOf(y.type);
    const std::string_view steps = given ? std::string_view(given->bytes) : "";
    if (steps.size() != places.size() * bytes) return ShapesChanged();
    for (const auto [index, place] : std::views::enumerate(places))
      steps.copy(&y.bytes[place * bytes], bytes, index * bytes);
    return {};
  }

  Status PlaceLastState(SequenceId id, const v1::Snapshot& snapshot) {
    for (const auto [name, given] : std::views::zip(std::array{"hn", "cn"}, snapshot.state())) {
      RONDO_ASSIGN(const TensorView from, ViewOf(name, given));
      Tensor& to = tensors_[name];
      if (to.shape.empty() || from.shape != Shape{to.shape[0], to.shape[2]}) return ShapesChanged();
      const int64_t width = to.shape[2];
      for (int64_t layer = 0; layer < to.shape[0]; ++layer) {
        Convert(&from.bytes[layer * width * SizeOf(from.type)], from.type,
                &to.bytes[(layer * rows_.batch + id) * width * SizeOf(to.type)], to.type, width);
      }
    }
    return {};
  }

  const Rows& rows_;
  const NamedTensors& first_inputs_;
  const v1::ModelInfo& model_;
  OutputPlaces places_;
  NamedTensors tensors_;
  bool sized_ = false;  // A graph's first step shows the width of its y.
};

Status StreamTensors(const Client& client, const FileCall& call, Playback playback,
                     const Result<v1::ModelInfo>& model, NamedTensors in) {
  const int64_t chunk = playback.chunk.value_or(1);
  TakeGradients(model, in);
  NamedTensors first_inputs;
  if (model && model->streamable()) {
    RONDO_ASSIGN(first_inputs, TakeFirstInputs(*model, call, in));
  }
  const Status native = CheckNativeNames(call, in);
  if (model) RONDO_TRY(CheckTypeOfX(*model, in));
  // No x has more axes than [steps, batch, inputs], so such a one is in the model's own shape.
  const bool own_names = !native || in["x"].shape.size() > 3;
  if (model && (model->format() == "onnx" || model->format() == "pipeline") && own_names) {
    NameOnlyInput(*model, in);
    return StreamByNames(client, call, playback, *model, in);
  }
  RONDO_TRY(native);
  RONDO_TRY(model);
  RONDO_TRY(CheckNotFeatures(*model, in["x"], call, chunk));
  if (Shape& shape = in["x"].shape; model->frame() > 0 && IsFloat(in["x"].type)) {
    // Samples, of one sequence or of several.
    if (shape.size() == 1) shape.insert(call.batch_first ? shape.begin() : shape.end(), 1);
    if (shape.size() == 2) shape.push_back(1);
  } else if (IsCausal(*model)) {
    if (shape.size() == 2 && IsFloat(in["x"].type)) shape.push_back(1);
  } else if (model->engine() == "graph" && IsFloat(in["x"].type)) {
    RONDO_ASSIGN(in, ChunksAsSteps(std::move(in), call, chunk));
    playback.chunk = 1;
  }
  RONDO_ASSIGN(const Rows rows, Rows::Of(InputsOf(in, call)));
  RowsRecording recording(rows, first_inputs, *model);
  return Play(client, call, playback, recording);
}

// One file holds every sequence's results, so versions of other shapes cannot share them.
void KeepToOneShape(const v1::ModelInfo& main, FileCall& call) {
  const auto shapes = [](const v1::ModelInfo& of) {
    return std::tuple(of.engine(), of.cell(), of.layers(), of.hidden_size(), of.projection_size(),
                      of.output_size(), of.last_step(), of.frame());
  };
  const auto differs = [&](const v1::ModelInfo& other) {
    return other.share() > 0 && shapes(other) != shapes(main);
  };
  if (std::ranges::none_of(main.other_versions(), differs)) return;
  call.model = Format("{}/{}", main.name(), main.version());
  std::println(stderr, "rondo: the model's versions differ in their shapes, so all runs on {}",
               Quoted(call.model));
}

}  // namespace

Status Stream(const Client& client, const FileCall& call, const Playback& playback) {
  RONDO_ASSIGN(Input input, ReadInput(client, call));
  if (input.model) KeepToOneShape(*input.model, input.call);
  if (auto* sound = std::get_if<Sound>(&input.values))
    return StreamSound(client, input.call, playback, *input.model, *sound);
  if (input.whole)
    return Invalid("model {} takes only whole sequences; use `rondo forward`", Quoted(call.model));
  return StreamTensors(client, input.call, playback, input.model,
                       std::get<NamedTensors>(std::move(input.values)));
}

}  // namespace rondo::cli
