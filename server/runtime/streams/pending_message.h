// One message of a stream, from its beginning to its reply.
#pragma once

#include <cstdint>
#include <forward_list>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "server/model/audio_chunks.h"
#include "server/runtime/job.h"
#include "server/runtime/runtime.h"
#include "server/runtime/streams/imported_versions.h"
#include "server/runtime/streams/message.h"
#include "server/runtime/streams/sequences.h"

namespace rondo {

// All that the message does to a sequence is one row of a job, so a sequence with an error is left
// as it was. Begin or Follow comes once, then Record for each of its jobs, then Settle. Not
// thread-safe.
class PendingMessage {
 public:
  // They outlive the message.
  struct Context {
    const Runtime& runtime;
    const CallLimits& limits;
    const std::string& model;
    Sequences& sequences;
    Quota* quota = nullptr;
    std::string_view version;  // Of new sequences, or empty for the one whose turn it is.
  };

  // The message outlives it too.
  PendingMessage(const Context& context, const StreamMessage& message, Clock::time_point now)
      : context_(context), message_(message), began_(now), lengths_(message.lengths) {}

  // In a reply, at most.
  static int64_t SnapshotBytes(const Model& model);

  // Marks its sequences busy, and returns a job for each loaded model that has some of them. The
  // caller adds the jobs' functions.
  std::vector<Job> Begin(const ImportedVersions& versions);

  // Whether it has one job, which does nothing but give outputs for the steps of all its chunks.
  bool CanBeFollowed() const;
  // The call that Begin would make once `earlier` had succeeded, if that is for the next chunks of
  // the same sequences, and has no error. It changes no sequence, so the message may be dropped
  // and begun anew. Otherwise it settles right after `earlier`.
  std::optional<Call> Follow(const PendingMessage& earlier);

  void Record(size_t job, Result<Outcome> outcome);
  bool running() const { return unrecorded_ > 0; }

  // Moves the sequences on, frees them, and makes the reply.
  void Settle(Clock::time_point now);

  // It views the message.
  StreamReply& reply() { return reply_; }
  // At most.
  int64_t reply_bytes() const { return reply_bytes_; }

 private:
  static constexpr int32_t kNone = -1;

  enum class Origin : uint8_t { kEarlier, kOpened, kImported, kForked };

  // What the message does to one sequence. It is small, since another thread settles it.
  struct Entry {
    int64_t first = 0;  // These three are as in StreamRow.
    int32_t chunk = 0;
    int32_t from = StreamRow::kNoSlot;
    int32_t sequence = 0, group = 0, extra = kNone;  // Indices.
    Origin origin = Origin::kEarlier;
    bool resets : 1 = false, fed : 1 = false, exported : 1 = false, closes : 1 = false;
    bool has_row : 1 = false, failed : 1 = false, lost : 1 = false;
  };

  // What few entries need.
  struct Extra {
    std::string_view given;  // As in StreamRow.
    Remainder remainder;     // As the message leaves it.
  };

  // The entries on one loaded model. They have a job where any has a row.
  struct Group {
    const LoadedModel* address = nullptr;
    std::shared_ptr<LoadedModel> loaded;  // Only where they have a job.
    const Result<Call>* chunks = nullptr;
    size_t rows = 0;
    int64_t chunks_run = 0;
    bool fed = false;  // Whether any row is.
    Result<Outcome> outcome;
  };

  // The message's chunks as a call with no rows, for one version of the model.
  struct Chunks {
    const Model* model = nullptr;
    Result<Call> call;
  };

  // What the message's opens begin with, on one version of the model.
  struct Beginnings {
    std::string_view states;            // Each one's in turn, or empty.
    std::vector<Remainder> remainders;  // Likewise.
  };

  using ChunkErrors = std::vector<std::pair<size_t, Error>>;

  Status Check() const;
  Status Plan(const ImportedVersions& versions);
  Status Open();
  Result<Beginnings> BeginningsOn(const Model& model);
  void Import(const ImportedVersions& versions);
  void Fork();
  void Reset();
  // Gives each chunk's entry, or null where that has an error. It adds those that are new.
  std::vector<Entry*> Claim(ChunkErrors& errors);
  Error WhyUnclaimed(size_t chunk, const Sequence* sequence, bool twice) const;
  // With what Claim gave, it plans the chunks and all that comes after them.
  Status PlanRest(std::span<Entry* const> fed, std::span<const ChunkErrors::value_type> errors);
  // Where the model has a frame, makes the message's chunks those of whole frames.
  Status CutFrames(std::span<Entry* const> fed);
  void RefuseOtherFrames(std::span<Entry* const> fed, int64_t frame, const Result<int64_t>& width);
  void RefuseOtherPipelines(std::span<Entry* const> fed, const Model& model);
  Status CutAudio(std::span<Entry* const> fed, const Model& model);
  // For each entry, whether its chunk ends its audio.
  std::vector<bool> FindFlushes();
  // Its frames then have no values yet, so they cannot be joined to others.
  bool HasLongAudio() const { return audio_ && audio_->has_long_chunk(); }
  void FinishAudio();
  void CheckChunk(Entry& entry);
  Result<Call>& ChunksFor(const Model& model);
  Result<Call> CheckChunks(const Model& model) const;
  void CountRows();
  Call MakeCall(const Group& group);

  void Collect(Group& group);
  void NoteExecution(const Group& group);
  // Returns false where they do not fit those of an earlier group.
  bool CollectOutputs(Group& group);
  void CollectSnapshots(const Group& group);
  void NotePart(const Group& group);
  void ShapeOutputs();
  void SettleEntry(const Entry& entry, Clock::time_point now);

  // These give null after an error for that sequence.
  Entry* Find(SequenceId id);
  Entry* Create(SequenceId id, Origin origin, const auto& take_slot);
  Entry& EntryOf(Sequence& sequence);
  int32_t GroupOf(const LoadedModel* loaded);
  void Refuse(SequenceId id, Error error);
  // For a sequence that the message makes. The message keeps that state's bytes.
  void Give(std::string_view state, Entry& entry);

  Sequence& SequenceOf(const Entry& entry) const { return context_.sequences[entry.sequence]; }
  SequenceDetails& DetailsOf(const Entry& entry) const {
    return context_.sequences.DetailsOf(SequenceOf(entry));
  }
  // The entries of its job, in the order of their rows.
  auto RowsOf(const Group& group) {
    return entries_ | std::views::filter([index = &group - groups_.data()](const Entry& entry) {
             return entry.has_row && entry.group == index;
           });
  }
  Extra& ExtraOf(Entry& entry);
  const Remainder& RemainderOf(const Entry& entry) const;
  // For an entry with no error: its chunk's rows, and the steps that those make.
  int64_t Sent(const Entry& entry) const { return entry.fed ? message_.lengths[entry.chunk] : 0; }
  int64_t Length(const Entry& entry) const { return entry.fed ? lengths_[entry.chunk] : 0; }
  bool Changes(const Entry& entry) const {
    return !entry.closes && (entry.origin != Origin::kEarlier || entry.resets || Length(entry) > 0);
  }

  Context context_;
  const StreamMessage& message_;
  Clock::time_point began_;
  std::span<const int64_t> lengths_;  // The message's, or its frames.
  std::vector<Entry> entries_;        // Plan reserves room for all, so that none moves.
  std::vector<Extra> extras_;
  std::vector<Group> groups_;
  size_t unrecorded_ = 0;
  int64_t reply_bytes_ = 0;
  std::forward_list<Chunks> chunks_;
  const Chunks* fed_ = nullptr;  // The first that the model takes. Any other has equal outputs.
  std::forward_list<std::string> given_;  // The states that came in the message.
  std::optional<Tensor> frames_;          // In place of the message's tensor, where that is cut.
  std::shared_ptr<AudioChunks> audio_;    // The same for a pipeline.
  std::unordered_set<SequenceId, SequenceHash> failed_;
  StreamReply reply_;
};

}  // namespace rondo
