#include "client/cpp/replay_log.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "base/format.h"
#include "client/cpp/server_errors.h"
#include "proto/translate.h"

namespace rondo {
namespace {

// A larger snapshot takes so many times more bytes of input to fall due.
constexpr double kUsualSnapshotBytes = 256 << 10;
// Past any server's limit, and far from overflow.
constexpr int64_t kLongest = int64_t{1} << 32;
constexpr size_t kLeastJournalBytes = 256;
constexpr int64_t kPhases = 1024;  // Of the limit on bytes.

int64_t StepsOf(const v1::Chunks& chunks) {
  int64_t steps = 0;
  for (const int64_t length : chunks.lengths()) steps += std::clamp<int64_t>(length, 0, kLongest);
  return steps;
}

int64_t BytesOf(const v1::Tensor& plain,
                const google::protobuf::Map<std::string, v1::Tensor>& named) {
  int64_t bytes = std::ssize(plain.data());
  for (const auto& [name, tensor] : named) bytes += std::ssize(tensor.data());
  return bytes;
}

int64_t StepBytes(const v1::Chunks& chunks) {
  return BytesOf(chunks.x(), chunks.named().inputs()) / std::max<int64_t>(StepsOf(chunks), 1);
}

}  // namespace

void ReplayLog::Rebase(Track& track, v1::Snapshot latest) const {
  track.position = latest.position();
  track.snapshot = std::move(latest);
  track.journal.Clear(options_.snapshot_bytes);
  track.lost.reset();
}

ReplayLog::Track& ReplayLog::Touch(SequenceId id) {
  Track& track = tracks_[id];
  // Only now is it known which of the earlier chunks ran.
  if (track.last_request <= settled_) track.next_position = track.position;
  track.last_request = planned_;
  return track;
}

void ReplayLog::Plan(v1::StreamRequest& request) {
  ++planned_;
  const auto begin = [&](SequenceId id, int64_t position) {
    Track& track = Touch(id);
    track.next_position = position;
    // Sequences that begin together should not all outgrow their journals together, nor all want
    // their snapshots together.
    track.journal.Reserve(kLeastJournalBytes + id % kLeastJournalBytes);
    track.steps_unsaved = static_cast<int64_t>(id % std::max<int64_t>(options_.snapshot_steps, 1));
    track.bytes_unsaved = options_.snapshot_bytes / kPhases * static_cast<int64_t>(id % kPhases);
  };
  for (const SequenceId id : request.opens().ids()) begin(id, 0);
  for (const v1::SequenceSnapshot& given : request.imports()) {
    begin(given.id(), std::min(given.snapshot().position(), int64_t{1} << 62));
  }
  for (const auto [id, parent] :
       std::views::zip(request.forks().ids(), request.forks().parents())) {
    begin(id, Touch(parent).next_position);
  }
  // A first snapshot ties a sequence to its version of the model. One that follows a reset leaves
  // no reset to replay.
  std::vector<SequenceId> due;
  for (const auto* ids : {&request.opens().ids(), &request.forks().ids(), &request.resets()})
    due.insert(due.end(), ids->begin(), ids->end());
  if (request.has_chunks()) PlanChunks(*request.mutable_chunks(), due);
  if (due.empty()) return;
  std::unordered_set<SequenceId> done(request.exports().begin(), request.exports().end());
  done.insert(request.closes().begin(), request.closes().end());
  for (const SequenceId id : due) {
    if (done.insert(id).second) request.add_exports(id);
  }
}

void ReplayLog::PlanChunks(v1::Chunks& chunks, std::vector<SequenceId>& due) {
  const int64_t step_bytes = StepBytes(chunks);
  const double most_bytes = static_cast<double>(options_.snapshot_bytes) *
                            std::max(static_cast<double>(state_bytes_) / kUsualSnapshotBytes, 1.0);
  chunks.mutable_positions()->Reserve(chunks.ids_size());
  for (const auto [id, given] : std::views::zip(chunks.ids(), chunks.lengths())) {
    const int64_t length = std::clamp<int64_t>(given, 0, kLongest);
    Track& track = Touch(id);
    chunks.add_positions(track.next_position);
    track.next_position += length;
    track.steps_unsaved += length;
    track.bytes_unsaved += length * step_bytes;
    if (track.steps_unsaved >= options_.snapshot_steps ||
        static_cast<double>(track.bytes_unsaved) >= most_bytes) {
      due.push_back(id);
      track.steps_unsaved = track.bytes_unsaved = 0;
    }
  }
}

void ReplayLog::Measure(const v1::StreamResponse& response) {
  if (response.snapshots().empty()) return;
  state_bytes_ = std::max(state_bytes_, static_cast<int64_t>(response.snapshots(0).ByteSizeLong()));
}

void ReplayLog::Record(const v1::Chunks& chunks, const v1::StreamResponse& response,
                       const StreamReply& reply) {
  const int64_t steps = StepsOf(chunks);
  if (steps == 0) return;
  step_reply_bytes_ =
      std::max(step_reply_bytes_, BytesOf(response.y(), response.outputs()) / steps);
  const Journal::Kind& kind = *kinds_.insert(KindOf(chunks, steps)).first;
  std::string room;
  const std::string_view bytes = PackSteps(chunks, kind, steps, room);
  const int64_t step_bytes = std::ssize(bytes) / steps;
  int64_t first = 0;
  for (const auto [id, length] : std::views::zip(chunks.ids(), chunks.lengths())) {
    if (length > 0 && !reply.errors.contains(id)) {
      Track& track = tracks_[id];
      track.position += length;
      track.journal.Append({&kind, length, bytes.substr(first * step_bytes, length * step_bytes)});
    }
    first += length;
  }
}

Result<StreamReply> ReplayLog::Settle(const v1::StreamRequest& request, int wanted,
                                      v1::StreamResponse& response) {
  if (response.has_refusal()) {
    Drop(request);
    return std::unexpected(FromProto(response.refusal()));
  }
  ++settled_;
  StreamReply reply{.execution = std::move(*response.mutable_execution())};
  for (const v1::SequenceError& failed : response.errors()) {
    Error& error = reply.errors[failed.id()] = FromProto(failed.error());
    const auto track = tracks_.find(failed.id());
    if (track == tracks_.end()) continue;
    if (error.code == Code::kNotFound) {
      track->second.snapshot.reset();
      error = track->second.lost.value_or(error);
    }
    Forget(failed.id());
  }
  for (const v1::SequenceSnapshot& given : request.imports()) {
    if (!reply.errors.contains(given.id())) Rebase(tracks_[given.id()], given.snapshot());
  }
  Record(request.chunks(), response, reply);
  reply.frames.assign(response.frames().begin(), response.frames().end());
  const std::unordered_set own(request.exports().begin(), request.exports().begin() + wanted);
  for (v1::SequenceSnapshot& taken : *response.mutable_snapshots()) {
    if (own.contains(taken.id())) reply.snapshots[taken.id()] = taken.snapshot();
    Rebase(tracks_[taken.id()], std::move(*taken.mutable_snapshot()));
  }
  for (const SequenceId id : request.closes()) {
    if (reply.errors.contains(id)) continue;
    tracks_[id].snapshot.reset();
    Forget(id);
  }
  for (const SequenceId id : request.forks().parents()) Forget(id);
  if (response.has_y()) {
    RONDO_ASSIGN(reply.y, TakeTensor("the reply's y", *response.mutable_y()));
  }
  RONDO_ASSIGN(reply.outputs, TakeTensors("the reply's", *response.mutable_outputs()));
  return reply;
}

void ReplayLog::Drop(const v1::StreamRequest& request) {
  ++settled_;
  for (const v1::SequenceSnapshot& given : request.imports()) Forget(given.id());
  for (const auto* ids : {&request.opens().ids(), &request.forks().ids(),
                          &request.forks().parents(), &request.chunks().ids()}) {
    for (const SequenceId id : *ids) Forget(id);
  }
}

// Unless it is open, or a planned request has it.
void ReplayLog::Forget(SequenceId id) {
  const auto found = tracks_.find(id);
  if (found == tracks_.end()) return;
  const Track& track = found->second;
  if (!track.snapshot && track.last_request <= settled_) tracks_.erase(found);
}

void ReplayLog::TakeHandover(v1::StreamResponse& response) {
  for (v1::SequenceSnapshot& taken : *response.mutable_snapshots()) {
    const auto track = tracks_.find(taken.id());
    // A server that leaves in the middle of a restoration is behind.
    if (track != tracks_.end() && track->second.position == taken.snapshot().position()) {
      Rebase(track->second, std::move(*taken.mutable_snapshot()));
    }
  }
}

std::vector<v1::StreamRequest> ReplayLog::Restoration(int64_t message_bytes) const {
  RestorationBuilder builder(message_bytes, step_reply_bytes_);
  for (const auto& [id, track] : tracks_) {
    if (track.snapshot) builder.Add(id, *track.snapshot, track.journal);
  }
  return std::move(builder).Finish();
}

void ReplayLog::Lose(SequenceId id, const Error& cause) {
  Track& track = tracks_[id];
  track.snapshot.reset();
  track.journal.Clear(0);
  track.lost = {cause.code, Format("sequence {} could not resume: {}", id, cause.message)};
}

}  // namespace rondo
