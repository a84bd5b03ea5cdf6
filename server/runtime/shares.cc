#include "server/runtime/shares.h"

#include <utility>

namespace rondo {

// The first version takes each turn at which its due, rounded, rises. The others share the turns
// that remain in the same way, so the last takes all that reach it.
int64_t VersionOfTurn(const Shares& shares, uint64_t turn) {
  int64_t round = 0;
  for (const auto& [version, share] : shares) round += share;
  auto place = static_cast<int64_t>(turn % round);
  for (const auto& [version, share] : shares) {
    const auto due = [&](int64_t turns) { return (turns * share + round / 2) / round; };
    if (due(place + 1) > due(place)) return version;
    place -= due(place);
    round -= share;
  }
  std::unreachable();
}

}  // namespace rondo
