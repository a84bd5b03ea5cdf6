#include "server/runtime/streams/sequence_queues.h"

#include <algorithm>
#include <new>

#include "base/text.h"
#include "server/runtime/handles.h"

namespace rondo {
namespace {

constexpr size_t kMaxWaitingTurns = 512;

}  // namespace

SequenceQueues::~SequenceQueues() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] {
    return std::ranges::all_of(queues_, [](auto& at) { return at.second.turns.empty(); });
  });
}

void SequenceQueues::ExpireIdle() {
  const std::scoped_lock lock(mutex_);
  sequences_.ExpireIdle(options_.now());
  sequences_.Shrink();
  std::erase_if(queues_, [&](const auto& at) {
    const bool expired = at.second.turns.empty() && !sequences_.contains(at.second.id);
    if (expired) options_.on_expired(at.first.model);
    return expired;
  });
}

bool SequenceQueues::IsInUse(Seconds lately) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(queues_, [&](const auto& at) {
    return !at.second.turns.empty() || options_.now() - last_use_ < lately;
  });
}

void SequenceQueues::Submit(const Key& key, Turn turn) {
  std::unique_lock lock(mutex_);
  const Position at = queues_.try_emplace(key).first;
  std::deque<Turn>& turns = at->second.turns;
  if (turns.size() >= kMaxWaitingTurns) {
    lock.unlock();
    return turn.done(Fail(Code::kResourceExhausted,
                          "{} requests wait for sequence {}; wait for their replies",
                          kMaxWaitingTurns, key.id));
  }
  turns.push_back(std::move(turn));
  if (turns.size() > 1) return;
  lock.unlock();
  RunTurns(at);
}

void SequenceQueues::Close(const Key& key) {
  const std::scoped_lock lock(mutex_);
  sequences_.Remove(std::exchange(queues_.at(key).id, kNone));
}

void SequenceQueues::RunTurns(Position at) {
  Status begun;
  do {
    std::unique_lock lock(mutex_);
    Turn& turn = at->second.turns.front();
    lock.unlock();
    begun = Begin(at, turn);
  } while (!begun && End(at, std::unexpected(begun.error())));
}

Result<SequenceQueues::Claimed> SequenceQueues::Claim(Position at, const Turn& turn) {
  const std::scoped_lock lock(mutex_);
  auto& [key, queue] = *at;
  const auto claimed = [&](const Sequence& of) {
    queue.remainder = sequences_.DetailsOf(of).remainder;
    return Claimed{sequences_.Share(of.loaded), of.slot};
  };
  Sequence* sequence = sequences_.Find(queue.id, options_.now());
  if (sequence != nullptr) {
    sequence->entry = 0;
  } else if (std::exchange(queue.id, kNone) != kNone) {
    options_.on_expired(key.model);
  }
  if (sequence != nullptr && !turn.start) return claimed(*sequence);
  RONDO_ASSIGN(const std::shared_ptr<const Version> version,
               turn.start ? runtime_.Assign({key.model, turn.version})
                          : runtime_.Find(key.model, turn.version));
  if (!turn.start) {
    return Fail(Code::kNotFound,
                "sequence {} is not open on replica {}: it had no sequence_start, or has ended, or "
                "expired (--idle-seconds), or lives on another replica",
                key.id, Quoted(ReplicaName()));
  }
  RONDO_TRY(CheckHasSequences(*version->model));
  RONDO_ASSIGN(Slot slot, Slot::Take(version->Least(&Device::sequences), turn.quota));
  queue.starting = ++last_id_;
  sequence = &sequences_.Add(queue.starting, std::move(slot));
  sequence->entry = 0;
  return claimed(*sequence);
}

Status SequenceQueues::Begin(Position at, Turn& turn) try {
  const Key& key = at->first;
  RONDO_ASSIGN(Claimed sequence, Claim(at, turn));
  RONDO_ASSIGN(Job job, turn.make(std::move(sequence.loaded), at->second.remainder));
  if (job.call.batch() != 1) {
    return Invalid("a request of a sequence needs a batch of 1; this one has {}", job.call.batch());
  }
  if (!turn.start && job.call.gives_state) {
    return Invalid("sequence {} has its own state; send one only with sequence_start", key.id);
  }
  job.call.stream_rows = {
      {.from = turn.start ? StreamRow::kNoSlot : sequence.slot, .to = sequence.slot}};
  job.done = [this, at](Result<Outcome> outcome) {
    if (End(at, std::move(outcome))) RunTurns(at);
  };
  return Device::Submit(std::move(job));
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

void SequenceQueues::Settle(Position at, const Turn& turn, bool succeeded) {
  Queue& queue = at->second;
  if (succeeded && turn.start) {
    std::swap(queue.id, queue.starting);
    options_.on_opened(at->first.model);
  }
  sequences_.Remove(std::exchange(queue.starting, kNone));
  if (succeeded && turn.end) sequences_.Remove(std::exchange(queue.id, kNone));
  const Clock::time_point now = options_.now();
  Sequence* sequence = sequences_.Find(queue.id, now);
  if (sequence == nullptr) return;
  if (succeeded) sequences_.DetailsOf(*sequence).remainder = std::move(queue.remainder);
  sequence->Release(now);
  last_use_ = now;
}

bool SequenceQueues::End(Position at, Result<Outcome> outcome) {
  std::unique_lock lock(mutex_);
  Queue& queue = at->second;
  Turn turn = std::move(queue.turns.front());
  Settle(at, turn, outcome.has_value());
  // The turn keeps its place until it is answered, or the next one's reply could overtake.
  lock.unlock();
  std::exchange(turn, {}).done(std::move(outcome));
  lock.lock();
  queue.turns.pop_front();
  const bool more = !queue.turns.empty();
  if (!more && queue.id == kNone) queues_.erase(at);
  ended_.notify_all();
  return more;
}

}  // namespace rondo
