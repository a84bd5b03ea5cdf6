// One message of a stream, from its arrival to its reply.
#pragma once

#include <cstdint>
#include <forward_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "server/runtime/job.h"
#include "server/runtime/runtime.h"
#include "server/runtime/streams/imported_versions.h"
#include "server/runtime/streams/message.h"
#include "server/runtime/streams/sequences.h"

namespace rondo {

// All that the message does to a sequence is one row of a job, so a sequence with an error is left
// as it was. Begin comes once, then Record for each of its jobs, then Settle. Not thread-safe.
class PendingMessage {
 public:
  // They outlive the message.
  struct Context {
    const Runtime& runtime;
    const CallLimits& limits;
    const std::string& model;
    Sequences& sequences;
    Quota* quota = nullptr;
  };

  PendingMessage(const Context& context, StreamMessage message, Clock::time_point arrived)
      : context_(context), message_(std::move(message)), arrived_(arrived) {}

  // In a reply, at most.
  static int64_t SnapshotBytes(const Model& model);

  // Whether an earlier message still runs on one of its sequences.
  bool MustWait() const;

  // Of its snapshots, until it begins.
  ImportedVersions& versions() { return versions_; }

  // Marks its sequences busy, and returns a job for each loaded model that has some of them. The
  // caller adds the jobs' functions.
  std::vector<Job> Begin(Clock::time_point now);

  void Record(size_t job, Result<Outcome> outcome);
  bool running() const { return unrecorded_ > 0; }

  // Moves the sequences on, frees them, and makes the reply.
  void Settle(Clock::time_point now);

  // It views the message.
  StreamReply& reply() { return reply_; }
  int64_t request_bytes() const { return message_.bytes; }
  // At most, once it has begun.
  int64_t reply_bytes() const { return reply_bytes_; }

 private:
  // What the message does to one sequence.
  struct Entry {
    SequenceId id = 0;
    Sequence* sequence = nullptr;
    int64_t StreamReply::* origin = nullptr;  // Where the message made it: the count it adds to.
    StreamRow row;
    Remainder remainder;           // As the message leaves it.
    int64_t sent = 0, length = 0;  // Its chunk's rows, and the steps that those make.
    bool resets = false, fed = false, closes = false, failed = false, lost = false;
  };

  // The entries of one job.
  struct Group {
    std::shared_ptr<LoadedModel> loaded;
    std::vector<Entry*> entries;
    Result<Outcome> outcome;
  };

  // The message's chunks as a call with no rows, for one version of the model.
  struct Chunks {
    const Model* model = nullptr;
    Result<Call> call;
  };

  Status Plan();
  Status Open();
  void Import();
  void Fork();
  void Reset();
  Status Feed();
  // The entry that a chunk is for, or null where that has an error already.
  Result<Entry*> Claim(size_t chunk);
  // Where the model has a frame, makes the message's chunks those of whole frames. `fed` has each
  // chunk's entry, or null.
  Status CutFrames(std::span<Entry* const> fed);
  void RefuseOtherFrames(std::span<Entry* const> fed, int64_t frame, const Result<int64_t>& width);
  void MakeGroups();
  Status CheckChunk(const Entry& entry, size_t chunk, int64_t first);
  const Result<Call>& ChunksFor(const Model& model);
  Result<Call> CheckChunks(const Model& model) const;
  Job MakeJob(const Group& group);

  void Collect(Group& group);
  void NoteExecution(const Group& group);
  // Returns false where they do not fit those of an earlier group.
  bool CollectOutputs(Group& group);
  void CollectSnapshots(const Group& group);
  void ShapeOutputs();
  void SettleEntry(const Entry& entry, Clock::time_point now);

  // These give null after an error for that sequence.
  Entry* Find(SequenceId id);
  Entry* Create(SequenceId id, int64_t StreamReply::* origin, const auto& loaded);
  Entry& EntryOf(SequenceId id, Sequence& sequence);
  void Refuse(SequenceId id, Error error);
  // For a sequence that the message makes. The message keeps that state's bytes.
  static void Give(std::string_view state, Entry& entry);

  Context context_;
  StreamMessage message_;
  ImportedVersions versions_{context_.runtime, context_.model, message_};
  Clock::time_point arrived_, began_;
  std::vector<Entry> entries_;  // Plan reserves room for all, so that none moves.
  std::unordered_set<SequenceId, SequenceHash> failed_;
  std::forward_list<std::string> given_;  // The states that came in the message.
  std::optional<Tensor> frames_;          // In place of the message's tensor, where that is cut.
  std::forward_list<Chunks> chunks_;
  const Chunks* fed_ = nullptr;  // The first that the model takes. Any other has equal outputs.
  std::vector<Group> groups_;
  size_t unrecorded_ = 0;
  int64_t reply_bytes_ = 0;
  StreamReply reply_;
};

}  // namespace rondo
