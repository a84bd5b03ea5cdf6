// A WebSocket's messages as those of a stream with one sequence. docs/http.md has their form.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/rpc/http/json_request.h"
#include "server/runtime/streams/message.h"

namespace rondo::http {

// A client's text message.
struct Command {
  static Result<Command> Read(std::string_view text);

  std::string op, token, traceparent;
  std::string type = "f32";
  int64_t width = 0;
  std::optional<int64_t> sample_rate;
  std::vector<JsonInput> inputs;
  std::optional<std::string> snapshot;
};

struct SocketMessage {
  static SocketMessage Of(const Error& error);

  std::string bytes;
  bool text = true;
};

// It counts the positions, so after an error it is of no use. Not thread-safe.
class LiveSequence {
 public:
  LiveSequence(std::string model, const CallLimits& limits)
      : model_(std::move(model)), limits_(limits) {}

  Result<StreamMessage> Take(Command command);
  Result<StreamMessage> TakeChunk(std::string_view bytes);
  // Of each reply in turn.
  Result<SocketMessage> Answer(const StreamReply& reply);

  // It takes nothing meanwhile, since the reply says what the model is and where the sequence is.
  bool is_opening() const { return !asked_.empty() && asked_.front().op == Op::kOpen; }
  bool has_opened() const { return opened_; }
  bool has_ended() const { return ended_; }
  bool awaits_replies() const { return !asked_.empty(); }

 private:
  enum class Op : uint8_t { kOpen, kChunk, kSnapshot, kEnd };
  struct Asked {
    Op op;
    int64_t position;  // After it.
  };

  Result<StreamMessage> Open(Command command);
  void NoteOpened(const Model& model, const Snapshot& snapshot);
  Result<Shape> ShapeOfChunk(size_t bytes) const;
  StreamMessage Feed(Op op, Tensor x);
  SocketMessage WriteResult(const StreamReply& reply, const Asked& asked) const;

  const std::string model_;
  const CallLimits& limits_;
  std::deque<Asked> asked_;
  bool opened_ = false, ended_ = false;
  int64_t position_ = 0;

  DType type_ = DType::kF32;
  int64_t width_ = 0;     // Of a row. Zero where a chunk is one row.
  bool is_flat_ = false;  // Whether x has no axis for that.
  bool is_pipeline_ = false;
  std::string name_of_y_ = "y";
};

}  // namespace rondo::http
