#include "server/runtime/streams/sequences.h"

#include <algorithm>
#include <bit>
#include <random>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/prefetch.h"

namespace rondo {
namespace {

constexpr size_t kRememberedExpiries = 1 << 16;
constexpr size_t kLeastToShrink = 64;

const LoadedModel* AddressOf(const auto& placement) { return placement.loaded.get(); }

Clock::duration LongestIdle(Seconds limit) {
  if (limit == Seconds::zero() || limit >= Clock::duration::max()) return Clock::duration::max();
  return std::chrono::floor<Clock::duration>(limit);
}

}  // namespace

size_t SequenceHash::operator()(SequenceId id) const noexcept {
  static const uint64_t seed = std::mt19937_64(std::random_device()())() | 1;
  const uint64_t product = id * seed;
  return ((product ^ product >> 32) * 0x9e3779b97f4a7c15) >> 32;
}

Sequences::Sequences(Seconds idle_limit)
    : longest_idle_(LongestIdle(idle_limit)), idle_limit_(idle_limit) {
  Rehash();
}

std::vector<SequenceId> Sequences::Ids() const {
  return all_ | std::views::filter([](const Sequence& at) { return at.loaded != nullptr; }) |
         std::views::transform(&Sequence::id) | std::ranges::to<std::vector>();
}

Error Sequences::Missing(SequenceId id) const {
  if (expired_.contains(id) || expired_earlier_.contains(id)) {
    return {Code::kNotFound, Format("sequence {} expired, after more than {} s without a message "
                                    "(--idle-seconds); open it again, or import its snapshot",
                                    id, idle_limit_.count())};
  }
  return {Code::kNotFound, Format("sequence {} is not open on this stream", id)};
}

bool Sequences::IsBusy(SequenceId id) const {
  const int32_t index = Search(id);
  return index != kAbsent && all_[index].entry != Sequence::kIdle;
}

void Sequences::Prefetch(size_t count) const {
  if (2 * count >= all_.size()) PrefetchAll(std::span(all_));
}

const std::shared_ptr<LoadedModel>& Sequences::Share(const LoadedModel* loaded) const {
  return std::ranges::find(placements_, loaded, AddressOf<Placement>)->loaded;
}

const Device* Sequences::latest_device() const {
  return placements_.empty() ? nullptr : &placements_.back().loaded->device();
}

size_t Sequences::BucketOf(SequenceId id) const {
  const size_t mask = buckets_.size() - 1;
  size_t bucket = SequenceHash()(id) & mask;
  while (buckets_[bucket] != kAbsent && all_[buckets_[bucket]].id != id)
    bucket = (bucket + 1) & mask;
  return bucket;
}

// A search may have passed it on the way to any that follow, so those are placed again.
void Sequences::Vacate(size_t bucket) {
  const size_t mask = buckets_.size() - 1;
  buckets_[bucket] = kAbsent;
  for (size_t next = (bucket + 1) & mask; buckets_[next] != kAbsent; next = (next + 1) & mask) {
    const int32_t index = std::exchange(buckets_[next], kAbsent);
    buckets_[BucketOf(all_[index].id)] = index;
  }
}

void Sequences::Rehash() {
  buckets_ = std::vector(std::bit_ceil(2 * size() + 2), kAbsent);
  for (const Sequence& sequence : all_) {
    if (sequence.loaded != nullptr) buckets_[BucketOf(sequence.id)] = IndexOf(sequence);
  }
}

Sequence& Sequences::Add(SequenceId id, Slot slot) {
  expired_.erase(id);
  expired_earlier_.erase(id);
  LoadedModel* loaded = slot.loaded().get();
  const auto placed = std::ranges::find(placements_, loaded, AddressOf<Placement>);
  if (placed == placements_.end()) {
    const auto holder = std::make_shared<std::shared_ptr<LoadedModel>>(slot.loaded());
    placements_.push_back({{holder, loaded}});
  } else {
    std::rotate(placed, placed + 1, placements_.end());
  }
  ++placements_.back().sequences;
  if (2 * (size() + 1) > buckets_.size()) Rehash();
  if (free_.empty()) {
    rest_.resize(all_.size() + 1);
    free_.push_back(IndexOf(all_.emplace_back()));
  }
  const int32_t index = buckets_[BucketOf(id)] = free_.back();
  free_.pop_back();
  all_[index] = {.id = id, .loaded = loaded, .slot = slot.index()};
  rest_[index].slot.emplace(std::move(slot));
  return all_[index];
}

void Sequences::Remove(SequenceId id) {
  const size_t bucket = BucketOf(id);
  const int32_t index = buckets_[bucket];
  if (index == kAbsent) return;
  Vacate(bucket);
  const LoadedModel* loaded = std::exchange(all_[index].loaded, nullptr);
  const auto placed = std::ranges::find(placements_, loaded, AddressOf<Placement>);
  if (--placed->sequences == 0) placements_.erase(placed);
  rest_[index].details = {};
  rest_[index].slot.reset();
  free_.push_back(index);
}

void Sequences::Shrink() {
  if (free_.size() < std::max(kLeastToShrink, 2 * size())) return;
  std::vector<Rest> rest;
  rest.reserve(size());
  for (Rest& own : rest_) {
    if (own.slot) rest.push_back(std::move(own));
  }
  rest_ = std::move(rest);
  std::erase_if(all_, [](const Sequence& at) { return at.loaded == nullptr; });
  all_.shrink_to_fit();
  free_ = std::vector<int32_t>();
  Rehash();
}

void Sequences::Clear() {
  all_.clear();
  rest_.clear();
  free_.clear();
  placements_.clear();
  Rehash();
}

void Sequences::Expire(SequenceId id) {
  if (expired_.size() == kRememberedExpiries) expired_earlier_ = std::exchange(expired_, {});
  expired_.insert(id);
  ++expiries_;
  Remove(id);
}

void Sequences::ExpireIdle(Clock::time_point now) {
  for (const Sequence& sequence : all_) {
    if (sequence.loaded != nullptr && IsOverdue(sequence, now)) Expire(sequence.id);
  }
}

}  // namespace rondo
