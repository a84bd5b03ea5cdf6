// What a stream knows of each of its sequences.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/journal.h"
#include "client/cpp/stream.h"

namespace rondo {

// All that a chunk touches, in one cache line.
struct alignas(64) Track {
  SequenceId id = 0;

  // As planned.
  uint64_t last_request = 0;
  int64_t next_position = 0;
  int64_t steps_unsaved = 0, bytes_unsaved = 0;

  // As settled.
  int64_t position = 0;
  // Of its steps since the snapshot that lie in kept requests: their bytes, and while there are
  // any, the number of the request that had the first.
  int64_t kept_bytes = 0;
  uint64_t first_kept = 0;
};

// The rest of a track.
struct Saved {
  std::optional<std::string> snapshot;  // Serialized. Absent unless the sequence is open.
  Journal journal;                      // The steps between that and those in kept requests.
  std::optional<Error> lost;
};

// A dense table: adding or erasing a track moves others. Not thread-safe.
class Tracks {
 public:
  std::span<const Track> all() const { return tracks_; }
  Saved& SavedOf(const Track& track) { return saved_[&track - tracks_.data()]; }

  Track* Find(SequenceId id);
  Track& FindOrAdd(SequenceId id);
  // The same for the chunk at that place in a message. They need no hash where the last message
  // had that sequence at that place.
  Track* Find(SequenceId id, size_t place) {
    return IsAt(id, place) ? &tracks_[recent_[place]] : Find(id);
  }
  Track& FindOrAdd(SequenceId id, size_t place) {
    return IsAt(id, place) ? tracks_[recent_[place]] : Remember(FindOrAdd(id), place);
  }
  // Asks the processor for the tracks that so many first places last had. A stream's memory has
  // usually left the caches since its last message.
  void Prefetch(size_t places) const;

  void Erase(Track& track);

 private:
  bool IsAt(SequenceId id, size_t place) const {
    return place < recent_.size() && recent_[place] < tracks_.size() &&
           tracks_[recent_[place]].id == id;
  }
  Track& Remember(Track& track, size_t place);

  std::vector<Track> tracks_;
  std::vector<Saved> saved_;
  absl::flat_hash_map<SequenceId, uint32_t> indexes_;
  std::vector<uint32_t> recent_;  // For each place, a guess at its track's index.
};

}  // namespace rondo
