// Answered requests, kept whole for the steps in them that no snapshot covers yet.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "client/cpp/journal.h"
#include "client/cpp/tracks.h"

namespace rondo {

// A steady stream copies no step: a request goes once all its sequences have later snapshots, and
// its memory then holds a new one. Where the requests take more than four times the bytes of the
// steps that are needed, the oldest goes sooner, and those of its steps move to their sequences'
// journals. So neither a slow sequence nor tiny steps hold much memory. Not thread-safe.
class KeptRequests {
 public:
  explicit KeptRequests(Tracks& tracks) : tracks_(tracks) {}

  // Moves on the sequences whose chunks have no error. The request has `steps` in all, and others
  // may still read it.
  void Add(std::shared_ptr<v1::StreamRequest> request, int64_t steps,
           const std::map<SequenceId, Error>& errors);
  // The steps that a sequence has had so far are not needed.
  void Discard(Track& track);
  // Lets go of the requests that are not worth their memory.
  void Trim();
  // Moves all steps to the journals.
  void Flush();

  // An empty request, which may have the memory of an earlier one.
  v1::StreamRequest TakeSpare();
  // That the requests take, with the spare ones.
  int64_t bytes() const { return held_bytes_ + spare_bytes_; }

 private:
  struct Kept {
    std::shared_ptr<v1::StreamRequest> request;
    int64_t bytes = 0;
    bool reusable = false;
    int64_t step_bytes = 0;          // 1 at least, so that every step counts.
    int64_t waiting = 0;             // Sequences that need this request, and no earlier one.
    std::vector<SequenceId> failed;  // In order.
  };

  void CopyOut(Kept& oldest);
  void PopOldest();
  void Retire(Kept kept);

  Tracks& tracks_;
  std::set<Journal::Kind> kinds_;
  std::deque<Kept> kept_, spares_;
  uint64_t oldest_ = 0;  // The number of the first of `kept_`.
  int64_t held_bytes_ = 0, needed_bytes_ = 0, spare_bytes_ = 0;
};

}  // namespace rondo
