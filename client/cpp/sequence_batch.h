// Requests of many callers as one stream message, and its reply as their results.
#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/sequence.h"

namespace rondo {

struct SequenceReply {
  Tensor y;
  NamedTensors outputs;
  v1::Snapshot snapshot;  // Of an open or an export.
};

struct SequenceRequest {
  // In the order of sending, so that closes make room for opens.
  enum class Action : uint8_t { kClose, kFinish, kFeed, kExport, kOpen };

  // These check and copy the tensors.
  Status SetX(const TensorView& given);
  Status SetNamed(const NamedViews& given, int64_t count);

  std::shared_ptr<SequenceRecord> record;
  Action action = Action::kClose;
  bool reset = false;
  int64_t steps = 1, bytes = 0;
  std::optional<Tensor> x;
  NamedTensors named;
  // Requests share a message only where this is equal, so that a reply splits in one way.
  std::string layout;
  const SequenceOptions* start = nullptr;  // Of an open that has h0, c0 or a snapshot.
  int64_t most_shared = std::numeric_limits<int64_t>::max();  // Requests in its message.
  Sequence::Callback<SequenceReply> done;
  std::string traceparent;  // Its caller's, or empty.
};

// What a batcher knows of one sequence.
struct SequenceRecord {
  SequenceId id = 0;
  std::string version;  // The model's hash, once it is open.
  bool has_tail = false;

  // The batcher's lock guards these.
  bool busy = false;                   // Whether one of its requests is ready or sent.
  std::list<SequenceRequest> backlog;  // Those after that one.
  int64_t unanswered = 0;              // Requests whose callbacks have not returned.
  DType audio_type = DType::kF32;      // Of the last chunk that has run, where it has a tail.
  bool refuses = false, close_sent = false;
};

// Requests with one action, one version and one layout, each of another sequence.
struct SequenceBatch {
  // Each has `most_bytes` at most, unless it is one request.
  static std::vector<SequenceBatch> Make(std::vector<SequenceRequest> requests, int64_t most_bytes);

  // It refers to the tensors that are left in `joined`.
  StreamRequest Message(NamedTensors& joined) const;
  // One for each request.
  std::vector<Result<SequenceReply>> Split(Result<StreamReply> reply) const;

  std::vector<SequenceRequest> requests;
  int64_t bytes = 0;
};

}  // namespace rondo
