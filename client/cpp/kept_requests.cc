#include "client/cpp/kept_requests.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

// In a steady stream half of the kept steps are needed, which makes this a little over 2.
constexpr int64_t kMostHeldPerNeeded = 4;
// Spare requests take this much, and an eighth of what the kept ones do.
constexpr int64_t kSpareBytes = 64 << 10;
// What a request, or a snapshot in it, takes besides its lists and its tensors' bytes.
constexpr int64_t kObjectBytes = 1024;
constexpr size_t kLeastJournalBytes = 256;

// An emptied request would go on holding their memory.
bool HasStates(const v1::StreamRequest& request) {
  const v1::Opens& opens = request.opens();
  return !request.imports().empty() || opens.has_h0() || opens.has_c0() || !opens.inputs().empty();
}

int64_t HeldBytes(const v1::StreamRequest& request) {
  const v1::Chunks& chunks = request.chunks();
  int64_t bytes = kObjectBytes + static_cast<int64_t>(chunks.x().data().capacity());
  for (const auto* ids :
       {&request.opens().ids(), &request.forks().ids(), &request.forks().parents(),
        &request.resets(), &chunks.ids(), &request.exports(), &request.closes()})
    bytes += static_cast<int64_t>(ids->SpaceUsedExcludingSelfLong());
  for (const auto* counts : {&chunks.positions(), &chunks.lengths()})
    bytes += static_cast<int64_t>(counts->SpaceUsedExcludingSelfLong());
  for (const auto& [name, tensor] : chunks.named().inputs()) bytes += std::ssize(tensor.data());
  if (!HasStates(request)) return bytes;
  for (const v1::SequenceSnapshot& given : request.imports())
    bytes += kObjectBytes + static_cast<int64_t>(given.ByteSizeLong());
  return bytes + static_cast<int64_t>(request.opens().ByteSizeLong());
}

}  // namespace

void KeptRequests::Add(std::shared_ptr<v1::StreamRequest> request, int64_t steps,
                       const std::map<SequenceId, Error>& errors) {
  const v1::Chunks& chunks = request->chunks();
  Kept kept{.bytes = HeldBytes(*request),
            .reusable = !HasStates(*request),
            .step_bytes = std::max<int64_t>(StepBytes(chunks, steps), 1),
            .failed = errors | std::views::keys | std::ranges::to<std::vector>()};
  kept.request = std::move(request);
  const uint64_t number = oldest_ + kept_.size();
  int64_t needed = 0;
  size_t place = 0;
  for (const auto [id, given] : std::views::zip(chunks.ids(), chunks.lengths())) {
    Track* track = tracks_.Find(id, place++);
    const int64_t length = ClampLength(given);
    if (track == nullptr || length == 0 || std::ranges::binary_search(kept.failed, id)) continue;
    if (track->kept_bytes == 0) {
      track->first_kept = number;
      ++kept.waiting;
    }
    track->position += length;
    track->kept_bytes += length * kept.step_bytes;
    needed += length * kept.step_bytes;
  }
  if (needed == 0) return Retire(std::move(kept));
  needed_bytes_ += needed;
  held_bytes_ += kept.bytes;
  kept_.push_back(std::move(kept));
}

void KeptRequests::Discard(Track& track) {
  tracks_.SavedOf(track).journal.Clear();
  if (track.kept_bytes == 0) return;
  --kept_[std::max(track.first_kept, oldest_) - oldest_].waiting;
  needed_bytes_ -= std::exchange(track.kept_bytes, 0);
}

void KeptRequests::Trim() {
  while (!kept_.empty() &&
         (kept_.front().waiting == 0 || held_bytes_ > kMostHeldPerNeeded * needed_bytes_)) {
    PopOldest();
  }
}

void KeptRequests::Flush() {
  while (!kept_.empty()) PopOldest();
}

void KeptRequests::CopyOut(Kept& oldest) {
  const v1::Chunks& chunks = oldest.request->chunks();
  const int64_t steps = StepsOf(chunks);
  const Journal::Kind& kind = *kinds_.insert(KindOf(chunks, steps)).first;
  std::string room;
  const std::string_view bytes = PackSteps(chunks, kind, steps, room);
  const int64_t step_bytes = std::ssize(bytes) / steps;
  int64_t next = 0;
  size_t place = 0;
  for (const auto [id, given] : std::views::zip(chunks.ids(), chunks.lengths())) {
    Track* track = tracks_.Find(id, place++);
    const int64_t length = ClampLength(given), first = std::exchange(next, next + length);
    if (track == nullptr || length == 0 || track->kept_bytes == 0 || track->first_kept > oldest_ ||
        std::ranges::binary_search(oldest.failed, id)) {
      continue;
    }
    Journal& journal = tracks_.SavedOf(*track).journal;
    // Sequences that begin together should not all outgrow their journals together.
    journal.Reserve(kLeastJournalBytes + id % kLeastJournalBytes);
    journal.Append({&kind, length, bytes.substr(first * step_bytes, length * step_bytes)});
    needed_bytes_ -= length * oldest.step_bytes;
    track->kept_bytes -= length * oldest.step_bytes;
    if (track->kept_bytes == 0) --oldest.waiting;
  }
}

void KeptRequests::PopOldest() {
  if (kept_.front().waiting > 0) CopyOut(kept_.front());
  Kept oldest = std::move(kept_.front());
  kept_.pop_front();
  ++oldest_;
  // Those that have later steps count as needing the next, which may have none of them.
  if (oldest.waiting > 0) kept_.front().waiting += oldest.waiting;
  held_bytes_ -= oldest.bytes;
  Retire(std::move(oldest));
}

void KeptRequests::Retire(Kept kept) {
  if (kept.reusable) {
    spare_bytes_ += kept.bytes;
    spares_.push_back(std::move(kept));
  }
  while (spare_bytes_ > kSpareBytes + held_bytes_ / 8) {
    spare_bytes_ -= spares_.front().bytes;
    spares_.pop_front();
  }
}

v1::StreamRequest KeptRequests::TakeSpare() {
  if (spares_.empty() || spares_.back().request.use_count() > 1) return {};
  std::atomic_thread_fence(std::memory_order_acquire);  // After the last other owner's reads.
  v1::StreamRequest spare = std::move(*spares_.back().request);
  spare_bytes_ -= spares_.back().bytes;
  spares_.pop_back();
  spare.Clear();
  return spare;
}

}  // namespace rondo
