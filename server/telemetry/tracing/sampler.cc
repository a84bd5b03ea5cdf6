#include "server/telemetry/tracing/sampler.h"

#include <algorithm>

namespace rondo {

std::vector<TraceParent> Sampler::Choose(const Request& request) {
  const auto admits = [&](Key key) {
    return request.stream == 0 || CountMessage(key, request.notable);
  };
  std::vector<TraceParent> chosen;
  for (const TraceParent& parent : request.parents) {
    if (parent.sampled && !std::ranges::contains(chosen, parent) &&
        admits({parent.trace[1], parent.span})) {
      chosen.push_back(parent);
    }
  }
  if (!request.parents.empty()) return chosen;
  const double draw = static_cast<double>(RandomId() >> 11) * 0x1p-53;  // From 0 to below 1.
  if (draw < options_.ratio && admits({request.stream, 0}))
    chosen.push_back({.trace = {RandomId(), RandomId()}, .sampled = true});
  return chosen;
}

bool Sampler::CountMessage(Key key, bool notable) {
  std::map<Key, int64_t> forgotten;  // It is freed after the lock.
  const std::scoped_lock lock(mutex_);
  if (recent_.size() == kRememberedParents)
    forgotten = std::exchange(earlier_, std::exchange(recent_, {}));
  if (auto known = earlier_.extract(key)) recent_.insert(std::move(known));
  int64_t& count = recent_[key];
  if (count >= options_.max_messages * (notable ? 2 : 1)) return false;
  ++count;
  return true;
}

}  // namespace rondo
