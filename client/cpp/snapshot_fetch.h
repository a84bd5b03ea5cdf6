// Fetches the snapshots that a request needs, where its own reply has no room for them.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "client/cpp/stream.h"

namespace rondo {

// It asks for a few at a time, and adds them to the request's response. Not thread-safe.
class SnapshotFetch {
 public:
  SnapshotFetch(v1::StreamResponse response, std::vector<SequenceId> ids);

  bool done() const { return ids_.empty(); }
  v1::StreamResponse Finish() && { return std::move(response_); }

  // For one at least.
  v1::StreamRequest Ask(int64_t most);
  // The answer to that. Fails where the server gives no snapshot.
  Status Take(v1::StreamResponse& response);

 private:
  v1::StreamResponse response_;
  std::vector<SequenceId> ids_;
  int64_t asked_ = 0, most_;
};

}  // namespace rondo
