// Calls that feed the same sequences one after another, as one call with longer chunks.
#pragma once

#include <cstdint>
#include <vector>

#include "server/model/call.h"
#include "server/runtime/job.h"

namespace rondo {

// Each call is of a stream's chunks, for a model with outputs at every step. It has the same
// sequences in the same rows as the others, and a chunk in each. Only the last exports any.
class JoinedCalls {
 public:
  // So many messages wait behind the first.
  JoinedCalls(const Model& model, Call first, size_t waiting, const CallLimits& limits);

  size_t size() const { return calls_.size(); }
  Call TakeFirst() { return std::move(calls_.front()); }

  // Whether a call that is like the first would fit.
  bool HasRoom() const { return Fits(calls_.front()); }
  // Returns false where its tensors are of another kind, or the whole would be too large.
  bool Add(Call call);

  // It owns its tensors.
  Call Join() const;
  // What each call would have had. No row has failed.
  std::vector<Outcome> Split(Outcome joined) const;

 private:
  bool Fits(const Call& call) const;
  // Calls visit(call's index, place in that call, place in the joined one, steps) for each chunk.
  void ForEachChunk(const auto& visit) const;

  std::vector<Call> calls_;
  int64_t steps_left_, bytes_left_;
};

}  // namespace rondo
