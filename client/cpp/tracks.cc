#include "client/cpp/tracks.h"

#include <ranges>
#include <utility>

namespace rondo {

Track* Tracks::Find(SequenceId id) {
  const auto found = indexes_.find(id);
  return found == indexes_.end() ? nullptr : &tracks_[found->second];
}

Track& Tracks::FindOrAdd(SequenceId id) {
  const auto [found, added] = indexes_.try_emplace(id, static_cast<uint32_t>(tracks_.size()));
  if (added) {
    tracks_.push_back({.id = id});
    saved_.emplace_back();
  }
  return tracks_[found->second];
}

Track& Tracks::Remember(Track& track, size_t place) {
  if (place >= recent_.size()) recent_.resize(place + 1);
  recent_[place] = static_cast<uint32_t>(&track - tracks_.data());
  return track;
}

void Tracks::Prefetch(size_t places) const {
  for (const uint32_t index : recent_ | std::views::take(places)) {
    if (index < tracks_.size()) __builtin_prefetch(&tracks_[index], 1, 2);
  }
}

void Tracks::Erase(Track& track) {
  indexes_.erase(track.id);
  if (&track != &tracks_.back()) {
    SavedOf(track) = std::move(saved_.back());
    track = tracks_.back();
    indexes_[track.id] = static_cast<uint32_t>(&track - tracks_.data());
  }
  tracks_.pop_back();
  saved_.pop_back();
}

}  // namespace rondo
