// Plays a file whose tensors go by the model's own names, and have its own shapes after some axes.
#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "client/cli/playback.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {
namespace {

using Ports = google::protobuf::RepeatedPtrField<v1::TensorInfo>;

const v1::TensorInfo* FindPort(const Ports& ports, std::string_view name) {
  const auto found = std::ranges::find(ports, name, &v1::TensorInfo::name);
  return found == ports.end() ? nullptr : &*found;
}

// A tensor of the file, as pieces that each have the model's own shape.
struct Pieces {
  // Those at these places, joined along the first axis.
  Tensor Join(const std::vector<int64_t>& places) const {
    Tensor joined{tensor->type, shape.empty() ? Shape{1} : shape};
    joined.shape[0] *= std::ssize(places);
    const int64_t size = Elements(shape) * SizeOf(tensor->type);
    for (const int64_t place : places) joined.bytes.append(tensor->bytes, place * size, size);
    return joined;
  }

  const Tensor* tensor = nullptr;
  Shape shape;
};

using NamedPieces = std::map<std::string, Pieces>;

// `room` keeps the tensors that the result views.
NamedViews JoinAll(const NamedPieces& all, const std::vector<int64_t>& places, NamedTensors& room) {
  NamedViews views;
  for (const auto& [name, pieces] : all) views[name] = (room[name] = pieces.Join(places)).view();
  return views;
}

class NamedRecording final : public Recording {
 public:
  NamedRecording(const v1::ModelInfo& model, const FileCall& call, const Playback& playback)
      : model_(model), call_(call), chunk_(playback.chunk.value_or(1)) {}

  // The file outlives it.
  Status Read(const NamedTensors& file) {
    RONDO_TRY(ReadAxes(file));
    RONDO_ASSIGN(lengths_, ReadLengths(Extra(file, "lengths"), steps_, rows_));
    RONDO_TRY(ReadResets(Extra(file, "resets")));
    for (const auto& [name, tensor] : file) RONDO_TRY(Sort(name, tensor));
    return {};
  }

  const std::vector<int64_t>& lengths() const override { return lengths_; }
  const OutputPlaces& places() const override { return output_places_; }
  const NamedTensors& outputs() const override { return outputs_; }

  void Fill(const Window& window, StreamRequest request,
            const std::function<void(const StreamRequest&)>& send) const override {
    NamedTensors room;
    if (!request.opens.empty()) {
      request.first_inputs = JoinAll(once_, {request.opens.begin(), request.opens.end()}, room);
    }
    std::erase_if(request.chunks, [](const auto& chunk) { return chunk.length == 0; });
    const std::vector<int64_t> places = Places(request.chunks, window.first);
    if (!places.empty()) request.inputs = JoinAll(inputs_, places, room);
    for (const auto [id, length] : request.chunks) {
      if (!resets_.empty() && resets_[Position(id, window.first)] != 0)
        request.resets.push_back(id);
    }
    send(request);
  }

  Status Place(const std::vector<StreamRequest::Chunk>& chunks, const StreamReply& reply) override {
    RONDO_ASSIGN(const std::vector<int64_t> places, output_places_.Next(chunks, reply));
    if (places.empty()) return {};
    for (const auto& [name, joined] : reply.outputs) {
      if (joined.shape.empty()) return ShapesChanged();
      const Shape shape = WholeShape(name, joined.shape, std::ssize(places));
      if (!outputs_.contains(name)) outputs_[name] = Tensor::Zeros(joined.type, shape);
      Tensor& whole = outputs_[name];
      if (whole.type != joined.type || whole.shape != shape) return ShapesChanged();
      const size_t size = joined.bytes.size() / places.size();
      for (const auto [index, place] : std::views::enumerate(places)) {
        joined.bytes.copy(whole.bytes.data() + place * size, size, index * size);
      }
    }
    return {};
  }

 private:
  // A tensor that is for this command, unless the model has an input of that name.
  std::optional<TensorView> Extra(const NamedTensors& file, const std::string& name) const {
    return FindPort(model_.inputs(), name) == nullptr ? Find(file, name) : std::nullopt;
  }

  // The first input shows the steps and the sequences.
  Status ReadAxes(const NamedTensors& file) {
    const auto port = std::ranges::find_if(model_.inputs(), [&](const v1::TensorInfo& input) {
      return file.contains(input.name()) && FindPort(model_.states(), input.name()) == nullptr;
    });
    if (port == model_.inputs().end()) {
      return Invalid("{} has no input with steps; model {} takes {}",
                     JsonString(call_.input.native()), Quoted(call_.model),
                     NamesOf(model_.inputs()));
    }
    const Tensor& tensor = file.find(port->name())->second;
    const int64_t axes = std::ssize(tensor.shape) - port->shape_size();
    if ((axes != 1 && axes != 2) || tensor.bytes.empty()) {
      return Invalid("{} has shape {}; it needs values, as [steps] or {} before the model's own {}",
                     Quoted(port->name()), ShapeText(tensor.shape),
                     call_.batch_first ? "[sequences, steps]" : "[steps, sequences]",
                     ShapeText({port->shape().begin(), port->shape().end()}));
    }
    step_axes_.assign(tensor.shape.begin(), tensor.shape.begin() + axes);
    steps_ = step_axes_[call_.batch_first ? axes - 1 : 0];
    rows_ = Elements(step_axes_) / steps_;
    if (axes == 2) row_axes_ = {rows_};
    output_places_ = OutputPlaces(model_, rows_, steps_, Elements(tensor.shape) / (steps_ * rows_),
                                  call_.batch_first);
    output_axes_ = step_axes_;
    output_axes_[call_.batch_first ? axes - 1 : 0] = output_places_.steps();
    return {};
  }

  Status ReadResets(const std::optional<TensorView>& given) {
    if (!given) return {};
    if (given->type != DType::kBool || given->shape != step_axes_) {
      return Invalid("resets is {} {}; it needs to be bool {}", Name(given->type),
                     ShapeText(given->shape), ShapeText(step_axes_));
    }
    resets_ = given->bytes;
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t step = 0; step < lengths_[row]; ++step) {
        if (step % chunk_ == 0 || resets_[Position(row, step)] == 0) continue;
        return Invalid("sequence {} is reset at step {}, within a chunk of {}; use --chunk 1", row,
                       step, chunk_);
      }
    }
    return {};
  }

  // Puts a tensor of the file among those of each step, or those that a sequence takes once.
  Status Sort(const std::string& name, const Tensor& tensor) {
    const bool once = FindPort(model_.states(), name) || FindPort(model_.held(), name);
    if (!once && FindPort(model_.inputs(), name) == nullptr) {
      if (name == "lengths" || name == "resets") return {};
      return Invalid("{} has a tensor {}, which model {} does not take; see `rondo models`",
                     JsonString(call_.input.native()), Quoted(name), Quoted(call_.model));
    }
    const Shape& axes = once ? row_axes_ : step_axes_;
    if (!std::ranges::equal(tensor.shape | std::views::take(axes.size()), axes)) {
      return Invalid("{} has shape {}; it needs to begin with {}, as the file's {}", Quoted(name),
                     ShapeText(tensor.shape), ShapeText(axes), once ? "sequences" : "first input");
    }
    const Shape own(tensor.shape.begin() + std::ssize(axes), tensor.shape.end());
    (once ? once_ : inputs_)[name] = {&tensor, own};
    return {};
  }

  static std::string NamesOf(const Ports& ports) {
    return Abridged(ports | std::views::transform([](auto& port) { return Quoted(port.name()); }));
  }

  int64_t Position(SequenceId id, int64_t step) const {
    const auto row = static_cast<int64_t>(id);
    return call_.batch_first ? row * steps_ + step : step * rows_ + row;
  }

  std::vector<int64_t> Places(const std::vector<StreamRequest::Chunk>& chunks,
                              int64_t first) const {
    std::vector<int64_t> places;
    for (const auto [id, length] : chunks) {
      for (int64_t step = first; step < first + length; ++step)
        places.push_back(Position(id, step));
    }
    return places;
  }

  // Of an output in the file, from that of so many steps of it.
  Shape WholeShape(const std::string& name, Shape joined, int64_t steps) const {
    joined[0] /= steps;
    const v1::TensorInfo* port = FindPort(model_.outputs(), name);
    if (port != nullptr && port->shape().empty() && joined == Shape{1}) return output_axes_;
    joined.insert(joined.begin(), output_axes_.begin(), output_axes_.end());
    return joined;
  }

  const v1::ModelInfo& model_;
  const FileCall& call_;
  const int64_t chunk_;
  // What stands before the model's own shape, for each step, each sequence and each output.
  Shape step_axes_, row_axes_, output_axes_;
  OutputPlaces output_places_;
  int64_t steps_ = 0, rows_ = 0;
  std::vector<int64_t> lengths_;
  std::string_view resets_;
  NamedPieces inputs_, once_;
  NamedTensors outputs_;
};

}  // namespace

Status StreamByNames(const Client& client, const FileCall& call, const Playback& playback,
                     const v1::ModelInfo& model, const NamedTensors& file) {
  NamedRecording recording(model, call, playback);
  RONDO_TRY(recording.Read(file));
  return Play(client, call, playback, recording);
}

}  // namespace rondo::cli
