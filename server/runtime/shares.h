// Divides new work among the versions of a model.
#pragma once

#include <cstdint>
#include <map>

namespace rondo {

// By the version's number. Each is from 0 to 2^20, and one at least is above 0.
using Shares = std::map<int64_t, int64_t>;

// The version whose turn that is. A round has as many turns as the shares sum to. In any run of
// that many turns, each version has exactly its share, and those are spread through the run.
int64_t VersionOfTurn(const Shares& shares, uint64_t turn);

}  // namespace rondo
