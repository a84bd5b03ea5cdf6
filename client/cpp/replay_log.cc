#include "client/cpp/replay_log.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "client/cpp/pipelines.h"
#include "client/cpp/reused_bytes.h"
#include "client/cpp/server_errors.h"
#include "proto/translate.h"

namespace rondo {
namespace {

// A larger snapshot takes so many times more bytes of input to fall due.
constexpr double kUsualSnapshotBytes = 256 << 10;
constexpr int64_t kFarFromOverflow = int64_t{1} << 62;

// A share of `whole` that the golden ratio spreads evenly over any run of ids.
int64_t PhaseOf(SequenceId id, int64_t whole) {
  const double share = static_cast<double>(id * 0x9E3779B97F4A7C15 >> 32) * 0x1p-32;
  return static_cast<int64_t>(share * static_cast<double>(std::min(whole, kFarFromOverflow)));
}

}  // namespace

Track& ReplayLog::Touch(Track& track) const {
  // Only now is it known which of the earlier chunks ran.
  if (track.last_request <= settled_) track.next_position = track.position;
  track.last_request = planned_;
  return track;
}

void ReplayLog::Begin(SequenceId id, int64_t position) {
  Track& track = Touch(tracks_.FindOrAdd(id));
  track.next_position = position;
  // Sequences that begin together should not all want their snapshots together.
  track.steps_unsaved = PhaseOf(id, options_.snapshot_steps);
  track.bytes_unsaved = PhaseOf(id, options_.snapshot_bytes);
}

void ReplayLog::Plan(v1::StreamRequest& request) {
  ++planned_;
  for (const SequenceId id : request.opens().ids()) Begin(id, 0);
  for (const v1::SequenceSnapshot& given : request.imports()) {
    Begin(given.id(), std::min(given.snapshot().position(), kFarFromOverflow));
  }
  for (const auto [id, parent] :
       std::views::zip(request.forks().ids(), request.forks().parents())) {
    Begin(id, Touch(tracks_.FindOrAdd(parent)).next_position);
  }
  // A first snapshot ties a sequence to its version of the model. One that follows a reset leaves
  // no reset to replay.
  due_.clear();
  for (const auto* ids : {&request.opens().ids(), &request.forks().ids(), &request.resets()})
    due_.insert(due_.end(), ids->begin(), ids->end());
  if (request.has_chunks()) PlanChunks(*request.mutable_chunks());
  if (!due_.empty()) ExportDue(request);
}

bool ReplayLog::HasSamplesAsRows(const v1::Tensor& x) const {
  if (x.shape_size() != 1) return has_frame_ && x.shape_size() == 2 && x.shape(1) == 1;
  return x.type() != v1::DATA_TYPE_I32 && x.type() != v1::DATA_TYPE_I64;
}

void ReplayLog::PlanChunks(v1::Chunks& chunks) {
  tracks_.Prefetch(chunks.ids_size());
  const int64_t step_bytes = StepBytes(chunks, StepsOf(chunks)),
                most_steps = options_.snapshot_steps;
  const double most_bytes = static_cast<double>(options_.snapshot_bytes) *
                            std::max(static_cast<double>(state_bytes_) / kUsualSnapshotBytes, 1.0);
  const int64_t most_counted = HasSamplesAsRows(chunks.x()) ? 1 : kFarFromOverflow;
  chunks.mutable_positions()->resize(chunks.ids_size(), 0);
  size_t place = 0;
  for (auto [id, given, position] :
       std::views::zip(chunks.ids(), chunks.lengths(), *chunks.mutable_positions())) {
    const int64_t length = ClampLength(given);
    Track& track = Touch(tracks_.FindOrAdd(id, place++));
    position = track.next_position;
    track.next_position += length;
    track.steps_unsaved += std::min(length, most_counted);
    track.bytes_unsaved += length * step_bytes;
    if (track.steps_unsaved >= most_steps ||
        static_cast<double>(track.bytes_unsaved) >= most_bytes) {
      due_.push_back(id);
      track.steps_unsaved = track.bytes_unsaved = 0;
    }
  }
}

// Each once, unless the request already exports or closes it.
void ReplayLog::ExportDue(v1::StreamRequest& request) {
  sorted_.assign(request.exports().begin(), request.exports().end());
  sorted_.insert(sorted_.end(), request.closes().begin(), request.closes().end());
  std::ranges::sort(sorted_);
  std::ranges::sort(due_);
  due_.erase(std::ranges::unique(due_).begin(), due_.end());
  for (const SequenceId id : due_) {
    if (!std::ranges::binary_search(sorted_, id)) request.add_exports(id);
  }
}

void ReplayLog::Measure(const v1::StreamResponse& response) {
  if (response.snapshots().empty()) return;
  state_bytes_ = std::max(state_bytes_, static_cast<int64_t>(response.snapshots(0).ByteSizeLong()));
  const v1::Snapshot& snapshot = response.snapshots(0).snapshot();
  has_frame_ = snapshot.frame() > 0 || IsOfPipeline(snapshot);
}

void ReplayLog::MeasureOutputs(const v1::StreamResponse& response, int64_t steps) {
  const int64_t bytes = BytesOf(response.y(), response.outputs());
  if (response.frames().empty() && response.rows().empty()) {
    step_reply_bytes_ = std::max(step_reply_bytes_, bytes / steps);
    return;
  }
  // One sample may complete a frame or bring many tails, so only the average says anything.
  step_reply_bytes_ = (framed_reply_bytes_ += bytes) / (framed_steps_ += steps);
}

void ReplayLog::Rebase(Track& track, const v1::Snapshot& latest) {
  kept_.Discard(track);
  track.position = latest.position();
  Saved& saved = tracks_.SavedOf(track);
  saved.lost.reset();
  const size_t size = latest.ByteSizeLong();
  std::string& bytes = saved.snapshot ? *saved.snapshot : saved.snapshot.emplace();
  WithRoomFor(size, bytes).resize(size);
  std::ignore = latest.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(bytes.data()));
}

void ReplayLog::End(Track& track) {
  kept_.Discard(track);
  tracks_.SavedOf(track).snapshot.reset();
}

void ReplayLog::TakeErrors(const v1::StreamResponse& response, StreamReply& reply) {
  for (const v1::SequenceError& failed : response.errors()) {
    Error& error = reply.errors[failed.id()] = FromProto(failed.error());
    Track* track = tracks_.Find(failed.id());
    if (track == nullptr) continue;
    if (error.code == Code::kNotFound) {
      End(*track);
      error = tracks_.SavedOf(*track).lost.value_or(error);
    }
    Forget(failed.id());
  }
}

void ReplayLog::TakeSnapshots(const v1::StreamRequest& request, int wanted,
                              const v1::StreamResponse& response, StreamReply& reply) {
  sorted_.assign(request.exports().begin(), request.exports().begin() + wanted);
  std::ranges::sort(sorted_);
  for (const v1::SequenceSnapshot& taken : response.snapshots()) {
    if (std::ranges::binary_search(sorted_, taken.id()))
      reply.snapshots[taken.id()] = taken.snapshot();
    Rebase(tracks_.FindOrAdd(taken.id()), taken.snapshot());
  }
}

Result<StreamReply> ReplayLog::Settle(std::shared_ptr<v1::StreamRequest> shared, int wanted,
                                      v1::StreamResponse& response) {
  const v1::StreamRequest& request = *shared;
  if (response.has_refusal()) {
    Drop(request);
    return std::unexpected(FromProto(response.refusal()));
  }
  ++settled_;
  StreamReply reply{.execution = std::move(*response.mutable_execution())};
  TakeErrors(response, reply);
  for (const v1::SequenceSnapshot& given : request.imports()) {
    if (!reply.errors.contains(given.id())) Rebase(tracks_.FindOrAdd(given.id()), given.snapshot());
  }
  tracks_.Prefetch(request.chunks().ids_size());
  const int64_t steps = StepsOf(request.chunks());
  kept_.Add(shared, steps, reply.errors);
  TakeSnapshots(request, wanted, response, reply);
  for (const SequenceId id : request.closes()) {
    if (reply.errors.contains(id)) continue;
    End(tracks_.FindOrAdd(id));
    Forget(id);
  }
  for (const SequenceId id : request.forks().parents()) Forget(id);
  if (steps > 0) MeasureOutputs(response, steps);
  shared.reset();
  kept_.Trim();
  reply.frames.assign(response.frames().begin(), response.frames().end());
  for (const auto& [name, rows] : response.rows())
    reply.rows[name].assign(rows.counts().begin(), rows.counts().end());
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
  Track* track = tracks_.Find(id);
  if (track == nullptr || tracks_.SavedOf(*track).snapshot || track->last_request > settled_)
    return;
  kept_.Discard(*track);
  tracks_.Erase(*track);
}

void ReplayLog::TakeHandover(const v1::StreamResponse& response) {
  for (const v1::SequenceSnapshot& taken : response.snapshots()) {
    Track* track = tracks_.Find(taken.id());
    // A server that leaves in the middle of a restoration is behind.
    if (track != nullptr && track->position == taken.snapshot().position())
      Rebase(*track, taken.snapshot());
  }
  kept_.Trim();
}

std::vector<v1::StreamRequest> ReplayLog::Restoration(int64_t message_bytes) {
  kept_.Flush();
  RestorationBuilder builder(message_bytes, step_reply_bytes_);
  for (const Track& track : tracks_.all()) {
    const Saved& saved = tracks_.SavedOf(track);
    v1::Snapshot snapshot;
    if (saved.snapshot && snapshot.ParseFromString(*saved.snapshot))
      builder.Add(track.id, std::move(snapshot), saved.journal);
  }
  return std::move(builder).Finish();
}

void ReplayLog::Lose(SequenceId id, const Error& cause) {
  Track& track = tracks_.FindOrAdd(id);
  End(track);
  tracks_.SavedOf(track).lost = {cause.code,
                                 Format("sequence {} could not resume: {}", id, cause.message)};
  kept_.Trim();
}

}  // namespace rondo
