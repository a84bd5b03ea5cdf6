// The regions of shared memory that clients have registered. It knows no protocol.
#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "base/result.h"
#include "server/shared_memory/added_pages.h"
#include "server/shared_memory/shared_object.h"

namespace rondo {

// Each has its own names for regions.
struct RegionOwner {
  std::string caller;
  uid_t user = 0;  // Of the client's process, as the system tells it.

  auto operator<=>(const RegionOwner&) const = default;
};

struct LocalClient {
  RegionOwner owner;
  std::weak_ptr<const void> connection;  // It expires once that has closed.
};

// Where one tensor lies. It does not keep its region, and fails once that has gone.
class RegionSlice {
 public:
  int64_t bytes() const { return bytes_; }
  // A copy, which the client cannot change. It allocates, so call it under a Meter.
  Result<std::string> Read() const;
  // At its beginning.
  Status Write(std::string_view bytes) const;

 private:
  friend class Regions;

  Result<std::shared_ptr<const SharedObject>> Hold() const;

  std::string region_;
  std::weak_ptr<const SharedObject> object_;
  AddedPages* pages_ = nullptr;
  int64_t offset_ = 0, bytes_ = 0;
};

// A region outlasts its connection, since a client may have several, or connect anew. It is
// abandoned from when that closes until another uses it. Any thread may call it. It outlives its
// slices.
class Regions {
 public:
  struct Options {
    int64_t max_regions = 1024;
    int64_t max_per_owner = 0;  // Zero for no limit of its own.
  };

  struct Extent {
    std::string key;
    uint64_t offset = 0, bytes = 0;

    bool operator==(const Extent&) const = default;
  };

  explicit Regions(Options options) : options_(options) {}

  // It replaces a region of that name which is abandoned, or has the same extent. At a limit, the
  // abandoned one that has been unused for longest makes room.
  Status Register(const LocalClient& client, const std::string& name, Extent extent);
  // For these two, an empty name means all of the owner's.
  void Unregister(const RegionOwner& owner, const std::string& name);
  Result<std::map<std::string, Extent>> List(const RegionOwner& owner, const std::string& name);

  Result<RegionSlice> Slice(const LocalClient& client, const std::string& name, uint64_t offset,
                            uint64_t bytes);

  // Drops the abandoned regions whose keys have been removed, which frees their memory.
  void Tend();

 private:
  struct Region {
    bool abandoned() const { return connection.expired(); }

    Extent extent;
    std::shared_ptr<const SharedObject> object;
    std::weak_ptr<const void> connection;
    int64_t last_use = 0;
  };
  using Key = std::pair<RegionOwner, std::string>;

  // For one more, among that owner's regions or else among all. The lock is held.
  Status MakeRoom(const RegionOwner* owner, int64_t limit, std::string_view flag);

  const Options options_;
  AddedPages pages_;
  std::mutex mutex_;  // Guards the two below.
  std::map<Key, Region> regions_;
  int64_t uses_ = 0;
};

}  // namespace rondo
