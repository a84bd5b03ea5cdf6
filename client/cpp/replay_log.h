// What a client must remember of its sequences to make them again on another server.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "client/cpp/kept_requests.h"
#include "client/cpp/restoration.h"
#include "client/cpp/stream.h"
#include "client/cpp/tracks.h"

namespace rondo {

// Each request is planned, and later either settled or dropped, in the same order. Not thread-safe.
class ReplayLog {
 public:
  explicit ReplayLog(const StreamOptions& options) : options_(options) {}
  ReplayLog(const ReplayLog&) = delete;
  ReplayLog& operator=(const ReplayLog&) = delete;

  // Learns the size of snapshots from any response.
  void Measure(const v1::StreamResponse& response);
  // How many take no more bytes than that. One, until one has been measured.
  int64_t SnapshotsWithin(int64_t bytes) const {
    return state_bytes_ > 0 ? bytes / state_bytes_ : 1;
  }

  // An empty request, which may have the memory of a settled one.
  v1::StreamRequest TakeSpare() { return kept_.TakeSpare(); }
  // Gives the chunks their positions, and appends the exports that are due.
  void Plan(v1::StreamRequest& request);
  // The reply has the snapshots of the request's first `wanted` exports. The log may keep the
  // request, and changes it only once it has no other owner.
  Result<StreamReply> Settle(std::shared_ptr<v1::StreamRequest> shared, int wanted,
                             v1::StreamResponse& response);
  // For a request that has changed nothing.
  void Drop(const v1::StreamRequest& request);

  void TakeHandover(const v1::StreamResponse& response);
  // The messages that bring a new call to where the settled requests left off.
  std::vector<v1::StreamRequest> Restoration(int64_t message_bytes = kRestorationBytes);
  // Gives up a sequence that no server takes. Its next requests fail with that error.
  void Lose(SequenceId id, const Error& cause);

  // That settled requests take.
  int64_t request_bytes() const { return kept_.bytes(); }

 private:
  Track& Touch(Track& track) const;
  void Begin(SequenceId id, int64_t position);
  // Gives the chunks their positions, and adds to `due_` those that have had enough steps.
  void PlanChunks(v1::Chunks& chunks);
  bool HasSamplesAsRows(const v1::Tensor& x) const;
  void ExportDue(v1::StreamRequest& request);

  void TakeErrors(const v1::StreamResponse& response, StreamReply& reply);
  void TakeSnapshots(const v1::StreamRequest& request, int wanted,
                     const v1::StreamResponse& response, StreamReply& reply);
  void MeasureOutputs(const v1::StreamResponse& response, int64_t steps);
  void Rebase(Track& track, const v1::Snapshot& latest);
  void End(Track& track);
  void Forget(SequenceId id);

  StreamOptions options_;
  Tracks tracks_;
  KeptRequests kept_{tracks_};
  uint64_t planned_ = 0, settled_ = 0;  // Requests.
  // The most that the server has sent for a snapshot, and for a step's outputs.
  int64_t state_bytes_ = 0, step_reply_bytes_ = 0;
  bool has_frame_ = false;
  int64_t framed_steps_ = 0, framed_reply_bytes_ = 0;  // In all, where the server cuts the chunks.
  std::vector<SequenceId> due_, sorted_;  // Of one message. They are here for their memory.
};

}  // namespace rondo
