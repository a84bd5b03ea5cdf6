#include "server/runtime/batcher.h"

namespace rondo {

void Batcher::TakeAbandoned(Jobs& abandoned) {
  for (auto at = jobs_.begin(); at != jobs_.end();) {
    const auto job = at++;
    if (job->abandoned()) abandoned.splice(abandoned.end(), jobs_, job);
  }
}

Jobs Batcher::Take() {
  Jobs batch;
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t bytes = 0;
  const auto fits = [&](const Job& job) {
    const Job& oldest = batch.front();
    const int64_t most = oldest.call.staged ? oldest.call.staged->most_rows : kMaxSequences;
    return job.loaded == oldest.loaded && CanShareBatch(job.call, oldest.call) && !job.alone &&
           !oldest.alone && sequences + job.call.batch() <= most &&
           tokens + job.call.tokens <= kMaxTokens && bytes + job.call.bytes <= kMaxBytes;
  };
  for (auto at = jobs_.begin(); at != jobs_.end();) {
    if (!batch.empty() && !fits(*at)) {
      ++at;
      continue;
    }
    sequences += at->call.batch();
    tokens += at->call.tokens;
    bytes += at->call.bytes;
    batch.splice(batch.end(), jobs_, at++);
  }
  return batch;
}

}  // namespace rondo
