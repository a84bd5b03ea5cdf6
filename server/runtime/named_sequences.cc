#include "server/runtime/named_sequences.h"

#include <algorithm>
#include <new>

#include "base/text.h"
#include "server/runtime/handles.h"

namespace rondo {
namespace {

constexpr size_t kMaxWaitingTurns = 512;

}  // namespace

NamedSequences::~NamedSequences() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] {
    return std::ranges::all_of(sequences_, [](auto& at) { return at.second.turns.empty(); });
  });
}

bool NamedSequences::HasExpired(const Sequence& sequence) const {
  return sequence.turns.empty() && options_.idle_limit > Seconds::zero() &&
         options_.now() - sequence.used > options_.idle_limit;
}

void NamedSequences::ExpireIdle() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(sequences_, [&](const auto& at) {
    const bool expired = HasExpired(at.second);
    if (expired) options_.on_expired(at.first.model);
    return expired;
  });
}

void NamedSequences::Submit(const Key& key, Turn turn) {
  std::unique_lock lock(mutex_);
  const auto [at, added] = sequences_.try_emplace(key);
  Sequence& sequence = at->second;
  if (!added && HasExpired(sequence)) {
    options_.on_expired(key.model);
    sequence.slot.reset();
  }
  if (sequence.turns.size() >= kMaxWaitingTurns) {
    lock.unlock();
    return turn.done(Fail(Code::kResourceExhausted,
                          "{} requests wait for sequence {}; wait for their replies",
                          kMaxWaitingTurns, key.id));
  }
  sequence.turns.push_back(std::move(turn));
  if (sequence.turns.size() > 1) return;
  lock.unlock();
  RunTurns(at);
}

void NamedSequences::RunTurns(Position at) {
  Status begun;
  do {
    std::unique_lock lock(mutex_);
    Turn& turn = at->second.turns.front();
    lock.unlock();
    begun = Begin(at, turn);
  } while (!begun && End(at, std::unexpected(begun.error())));
}

Status NamedSequences::Begin(Position at, Turn& turn) try {
  auto& [key, sequence] = *at;
  if (turn.start) {
    RONDO_ASSIGN(const std::shared_ptr<const Version> version, runtime_.Find(key.model));
    RONDO_TRY(CheckHasSequences(*version->model));
    RONDO_ASSIGN(Slot slot, Slot::Take(version->Least(&Device::sequences), turn.quota));
    sequence.starting.emplace(std::move(slot));
  }
  const std::optional<Slot>& slot = turn.start ? sequence.starting : sequence.slot;
  if (!slot) {
    RONDO_TRY(runtime_.Find(key.model));
    return Fail(Code::kNotFound,
                "sequence {} is not open on replica {}: it had no sequence_start, or has ended, or "
                "expired (--idle-seconds), or lives on another replica",
                key.id, Quoted(ReplicaName()));
  }
  RONDO_ASSIGN(Job job, turn.make(slot->loaded()));
  if (job.call.batch() != 1) {
    return Invalid("a request of a sequence needs a batch of 1; this one has {}", job.call.batch());
  }
  if (!turn.start && (job.call.request.h0 || job.call.request.c0)) {
    return Invalid("sequence {} has its own state; send one only with sequence_start", key.id);
  }
  job.call.stream_rows = {
      {.from = turn.start ? StreamRow::kNoSlot : slot->index(), .to = slot->index()}};
  job.done = [this, at](Result<Outcome> outcome) {
    if (End(at, std::move(outcome))) RunTurns(at);
  };
  return Device::Submit(std::move(job));
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

bool NamedSequences::End(Position at, Result<Outcome> outcome) {
  std::unique_lock lock(mutex_);
  Sequence& sequence = at->second;
  Turn turn = std::move(sequence.turns.front());
  sequence.used = options_.now();
  if (outcome && sequence.starting) {
    sequence.slot.emplace(*std::move(sequence.starting));
    options_.on_opened(at->first.model);
  }
  sequence.starting.reset();
  if (outcome && turn.end) sequence.slot.reset();
  // The turn keeps its place until it is answered, or the next one's reply could overtake.
  lock.unlock();
  std::exchange(turn, {}).done(std::move(outcome));
  lock.lock();
  sequence.turns.pop_front();
  const bool more = !sequence.turns.empty();
  if (!more && !sequence.slot) sequences_.erase(at);
  ended_.notify_all();
  return more;
}

}  // namespace rondo
