#include "server/rpc/http/live_sequence.h"

#include <absl/strings/escaping.h>

#include <cstring>
#include <utility>

#include "base/text.h"
#include "proto/translate.h"
#include "server/rpc/http/json_values.h"
#include "server/rpc/stream_wire.h"
#include "server/rpc/wire.h"

namespace rondo::http {
namespace {

constexpr SequenceId kId = 1;
constexpr std::span<const SequenceId> kIds(&kId, 1);
constexpr size_t kAlignment = 8;

size_t Aligned(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

Result<int64_t> ReadCount(JsonReader& reader, std::string_view name) {
  RONDO_ASSIGN(const std::string_view word, reader.ReadWord());
  if (const auto count = ParseNumber<int32_t>(word); count && *count > 0) return *count;
  return Invalid("{} is {:.40}; it needs a whole number from 1", name, word);
}

Result<DType> ParseType(std::string_view name) {
  for (const DType type : {DType::kF32, DType::kI16, DType::kI32, DType::kI64}) {
    if (Name(type) == name) return type;
  }
  return Invalid("the type is {}; it needs to be f32, i16, i32 or i64", Quoted(name));
}

Tensor PcmAsFloats(Shape shape, std::string_view bytes) {
  Tensor floats = Tensor::Zeros(DType::kF32, std::move(shape));
  for (size_t index = 0; index < bytes.size() / sizeof(int16_t); ++index) {
    int16_t sample = 0;
    std::memcpy(&sample, &bytes[index * sizeof(sample)], sizeof(sample));
    const float value = static_cast<float>(sample) / 32768;
    std::memcpy(&floats.bytes[index * sizeof(value)], &value, sizeof(value));
  }
  return floats;
}

Result<SocketMessage> WriteSnapshot(std::string_view op, const StreamReply& reply) {
  std::string bytes(ResponseSize(reply), '\0');
  WriteResponse(reply, bytes.data());
  v1::StreamResponse response;
  if (!response.ParseFromString(bytes) || response.snapshots().empty())
    return Fail(Code::kUnavailable, "the sequence gave no snapshot; resume from an earlier one");
  const v1::Snapshot& snapshot = response.snapshots(0).snapshot();
  return SocketMessage{Format(R"({{"op":"{}","position":{},"version":{},"snapshot":"{}"}})", op,
                              snapshot.position(), snapshot.model_version(),
                              absl::Base64Escape(snapshot.SerializeAsString()))};
}

}  // namespace

Result<Command> Command::Read(std::string_view text) {
  Command command;
  JsonReader reader(text);
  RONDO_TRY(reader.ReadObject([&](const std::string& key) -> Status {
    if (key == "op" || key == "token" || key == "type") {
      std::string& to = key == "op" ? command.op : key == "token" ? command.token : command.type;
      RONDO_ASSIGN(to, reader.ReadString());
    } else if (key == "snapshot") {
      RONDO_ASSIGN(command.snapshot, reader.ReadString());
    } else if (key == "traceparent") {
      RONDO_ASSIGN(command.traceparent, reader.ReadString());
    } else if (key == "width") {
      RONDO_ASSIGN(command.width, ReadCount(reader, key));
    } else if (key == "sample_rate") {
      RONDO_ASSIGN(command.sample_rate, ReadCount(reader, key));
    } else if (key == "inputs") {
      std::string_view binary;
      RONDO_ASSIGN(command.inputs, ReadInputs(reader, binary));
    } else {
      return Invalid(
          "the message has the key {}; there are op, token, type, width, sample_rate, inputs, "
          "snapshot and traceparent",
          Quoted(key));
    }
    return {};
  }));
  RONDO_TRY(reader.ExpectEnd());
  return command;
}

SocketMessage SocketMessage::Of(const Error& error) {
  return {Format(R"({{"op":"error","code":"{}","error":{}}})", Name(error.code),
                 JsonString(error.message))};
}

Result<StreamMessage> LiveSequence::Take(Command command) {
  if (command.op != "open" && command.op != "snapshot" && command.op != "end")
    return Invalid("the op is {}; there are token, open, snapshot and end", Quoted(command.op));
  if (opened_ == (command.op == "open"))
    return Invalid(R"(a socket needs one {{"op": "open"}}, before its other messages)");
  if (command.op == "open") return Open(std::move(command));
  if (command.op == "snapshot") {
    asked_.push_back({Op::kSnapshot, position_});
    return StreamMessage{.exports = kIds};
  }
  ended_ = true;
  StreamMessage last = Feed(Op::kEnd, {type_, {0}});
  last.closes = kIds;
  return last;
}

Result<StreamMessage> LiveSequence::Open(Command command) {
  RONDO_ASSIGN(type_, ParseType(command.type));
  width_ = command.width;
  v1::StreamRequest request;
  request.add_exports(kId);
  if (command.snapshot) {
    v1::SequenceSnapshot& import = *request.add_imports();
    import.set_id(kId);
    std::string bytes;
    if (!absl::Base64Unescape(*command.snapshot, &bytes))
      return Invalid("the snapshot is not in base64; send it as the server gave it");
    RONDO_TRY(Parse(bytes, *import.mutable_snapshot()));
  } else {
    request.mutable_opens()->add_ids(kId);
    auto& inputs = *request.mutable_opens()->mutable_inputs();
    if (command.sample_rate)
      inputs["sample_rate"] = ToProto(Tensor::FromIntegers({1}, {&*command.sample_rate, 1}));
    for (JsonInput& input : command.inputs) {
      if (inputs.contains(input.name)) return Invalid("input {} comes twice", Quoted(input.name));
      if (input.tensor.shape.empty()) input.tensor.shape = {1};
      inputs[input.name] = ToProto(std::move(input.tensor));
    }
  }
  const auto bytes = std::make_shared<const std::string>(request.SerializeAsString());
  StreamMessage message = ReadStreamMessage(*bytes, bytes, limits_);
  message.model = model_;  // It need not be UTF-8, as Protobuf's strings do.
  opened_ = true;
  asked_.push_back({Op::kOpen, 0});
  return message;
}

void LiveSequence::NoteOpened(const Model& model, const Snapshot& snapshot) {
  position_ = snapshot.position;
  is_pipeline_ = model.pipeline != nullptr;
  if (is_pipeline_) name_of_y_ = model.listed_signature().outputs[0].name;
  const bool ids = IsIndex(type_);
  if (width_ == 0) width_ = model.signature.input_size;
  is_flat_ = model.signature.frame > 0 || (ids && (model.is_stack() || width_ == 1));
  if (is_flat_) width_ = 1;
}

Result<Shape> LiveSequence::ShapeOfChunk(size_t bytes) const {
  const int64_t values = static_cast<int64_t>(bytes) / SizeOf(type_);
  if (bytes % (SizeOf(type_) * std::max<int64_t>(width_, 1)) != 0) {
    return Invalid("a chunk has {} bytes; it needs whole {} of {}", bytes,
                   width_ > 1 ? Format("steps of {} values", width_) : "values", Name(type_));
  }
  if (is_flat_ || values == 0) return Shape{values};
  return width_ == 0 ? Shape{1, values} : Shape{values / width_, width_};
}

Result<StreamMessage> LiveSequence::TakeChunk(std::string_view bytes) {
  if (!opened_) return Invalid(R"(a socket needs {{"op": "open"}} before its first chunk)");
  RONDO_ASSIGN(Shape shape, ShapeOfChunk(bytes.size()));
  if (type_ == DType::kI16 && !is_pipeline_)
    return Feed(Op::kChunk, PcmAsFloats(std::move(shape), bytes));
  return Feed(Op::kChunk, {type_, std::move(shape), std::string(bytes)});
}

StreamMessage LiveSequence::Feed(Op op, Tensor x) {
  struct Chunk {
    int64_t position, length;
    Tensor x;
  };
  const int64_t length = x.shape[0];
  const auto chunk = std::make_shared<const Chunk>(position_, length, std::move(x));
  asked_.push_back({op, position_ += length});
  // An empty chunk beside a close is what flushes a pipeline.
  if (length == 0 && !is_pipeline_) return {};
  return {.owner = chunk,
          .bytes = std::ssize(chunk->x.bytes),
          .chunks = kIds,
          .positions = {&chunk->position, 1},
          .lengths = {&chunk->length, 1},
          .x = chunk->x.view()};
}

Result<SocketMessage> LiveSequence::Answer(const StreamReply& reply) {
  if (reply.handover) return WriteSnapshot("handover", reply);
  const Asked asked = asked_.front();
  asked_.pop_front();
  RONDO_TRY(reply.accepted);
  if (!reply.errors.empty()) return std::unexpected(reply.errors[0].second);
  if (asked.op == Op::kChunk || asked.op == Op::kEnd) return WriteResult(reply, asked);
  RONDO_ASSIGN(SocketMessage message,
               WriteSnapshot(asked.op == Op::kOpen ? "opened" : "snapshot", reply));
  if (asked.op == Op::kOpen) NoteOpened(*reply.model, reply.snapshots[0].second);
  return message;
}

SocketMessage LiveSequence::WriteResult(const StreamReply& reply, const Asked& asked) const {
  std::vector<std::pair<std::string_view, const Tensor*>> outputs;
  outputs.reserve(reply.outputs.size() + 1);
  if (reply.y) outputs.emplace_back(name_of_y_, &*reply.y);
  for (const auto& [name, tensor] : reply.outputs) outputs.emplace_back(name, &tensor);
  std::string json =
      Format(R"({{"position":{},"end":{},"outputs":[)", asked.position, asked.op == Op::kEnd);
  size_t offset = 0;
  for (std::string_view gap; const auto& [name, tensor] : outputs) {
    json += Format(R"({}{{"name":{},"type":"{}","shape":{},"offset":{},"size":{}}})",
                   std::exchange(gap, ","), JsonString(name), Name(tensor->type),
                   ShapeText(tensor->shape), offset, tensor->bytes.size());
    offset = Aligned(offset + tensor->bytes.size());
  }
  json += "]}";
  json.resize(Aligned(sizeof(uint32_t) + json.size()) - sizeof(uint32_t), ' ');
  const auto length = static_cast<uint32_t>(json.size());
  SocketMessage message{.text = false};
  message.bytes.reserve(sizeof(length) + json.size() + offset);
  message.bytes.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(json);
  for (const auto& [name, tensor] : outputs) {
    message.bytes.resize(Aligned(message.bytes.size()));
    message.bytes += tensor->bytes;
  }
  return message;
}

}  // namespace rondo::http
