// What a client must remember of its sequences to make them again on another server.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "client/cpp/journal.h"
#include "client/cpp/restoration.h"
#include "client/cpp/stream.h"

namespace rondo {

// Each request is planned, and later either settled or dropped, in the same order. Not thread-safe.
class ReplayLog {
 public:
  explicit ReplayLog(const StreamOptions& options) : options_(options) {}

  // Learns the size of snapshots from any response.
  void Measure(const v1::StreamResponse& response);
  // How many take no more bytes than that. One, until one has been measured.
  int64_t SnapshotsWithin(int64_t bytes) const {
    return state_bytes_ > 0 ? bytes / state_bytes_ : 1;
  }

  // Gives the chunks their positions, and appends the exports that are due.
  void Plan(v1::StreamRequest& request);
  // The reply has the snapshots of the request's first `wanted` exports.
  Result<StreamReply> Settle(const v1::StreamRequest& request, int wanted,
                             v1::StreamResponse& response);
  // For a request that has changed nothing.
  void Drop(const v1::StreamRequest& request);

  void TakeHandover(v1::StreamResponse& response);
  // The messages that bring a new call to where the settled requests left off.
  std::vector<v1::StreamRequest> Restoration(int64_t message_bytes = kRestorationBytes) const;
  // Gives up a sequence that no server takes. Its next requests fail with that error.
  void Lose(SequenceId id, const Error& cause);

 private:
  struct Track {
    // As planned.
    uint64_t last_request = 0;
    int64_t next_position = 0;
    int64_t steps_unsaved = 0, bytes_unsaved = 0;

    // As settled.
    int64_t position = 0;
    Journal journal;
    std::optional<v1::Snapshot> snapshot;  // Absent unless the sequence is open.
    std::optional<Error> lost;
  };

  Track& Touch(SequenceId id);
  // Gives the chunks their positions, and adds to `due` those whose journals are long enough.
  void PlanChunks(v1::Chunks& chunks, std::vector<SequenceId>& due);
  void Rebase(Track& track, v1::Snapshot latest) const;
  void Record(const v1::Chunks& chunks, const v1::StreamResponse& response,
              const StreamReply& reply);
  void Forget(SequenceId id);

  StreamOptions options_;
  std::set<Journal::Kind> kinds_;
  absl::flat_hash_map<SequenceId, Track> tracks_;
  uint64_t planned_ = 0, settled_ = 0;  // Requests.
  // The most that the server has sent for a snapshot, and for a step's outputs.
  int64_t state_bytes_ = 0, step_reply_bytes_ = 0;
};

}  // namespace rondo
