#include "client/cpp/snapshot_fetch.h"

#include <algorithm>
#include <unordered_set>

#include "client/cpp/server_errors.h"

namespace rondo {

SnapshotFetch::SnapshotFetch(v1::StreamResponse response, std::vector<SequenceId> ids)
    : response_(std::move(response)), ids_(std::move(ids)), most_(std::ssize(ids_)) {
  std::unordered_set<SequenceId> failed;
  for (const v1::SequenceError& error : response_.errors()) failed.insert(error.id());
  std::erase_if(ids_, [&](SequenceId id) { return failed.contains(id); });
}

v1::StreamRequest SnapshotFetch::Ask(int64_t most) {
  asked_ = std::max<int64_t>(std::min<int64_t>({most, most_, std::ssize(ids_)}), 1);
  v1::StreamRequest request;
  request.mutable_exports()->Assign(ids_.end() - asked_, ids_.end());
  return request;
}

Status SnapshotFetch::Take(v1::StreamResponse& response) {
  if (response.has_refusal()) {
    const Error refusal = FromProto(response.refusal());
    most_ = asked_ / 2;
    return most_ > 0 && IsPastLimit(refusal) ? Status() : std::unexpected(refusal);
  }
  if (!response.errors().empty()) return std::unexpected(FromProto(response.errors(0).error()));
  for (v1::SequenceSnapshot& taken : *response.mutable_snapshots())
    *response_.add_snapshots() = std::move(taken);
  ids_.resize(ids_.size() - asked_);
  return {};
}

}  // namespace rondo
