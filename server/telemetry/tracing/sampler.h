// Decides which requests are traced.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "server/telemetry/tracing/trace_parent.h"

namespace rondo {

// A caller's decision holds, and the ratio is for requests with no parent. Any thread may call it.
class Sampler {
 public:
  struct Options {
    double ratio = 1;
    // Of streams, under one parent, or with none in one stream. So many more may be slow or fail.
    int64_t max_messages = 100;
  };

  struct Request {
    std::span<const TraceParent> parents;
    uint64_t stream = 0;   // A number that no other stream has. Zero for a single call.
    bool notable = false;  // Whether it was slow, or failed.
  };

  // A parent's count is forgotten once so many others have been seen since, at the earliest.
  static constexpr size_t kRememberedParents = 16384;

  explicit Sampler(const Options& options) : options_(options) {}

  // The parents that it is traced under.
  std::vector<TraceParent> Choose(const Request& request);

 private:
  using Key = std::pair<uint64_t, uint64_t>;

  // Returns whether the message is within the limit, and then counts it.
  bool CountMessage(Key key, bool notable);

  const Options options_;
  std::mutex mutex_;  // Guards the two below.
  std::map<Key, int64_t> recent_, earlier_;
};

}  // namespace rondo
