// The messages that make sequences again on a new call.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "client/cpp/journal.h"
#include "client/cpp/stream.h"

namespace rondo {

inline constexpr int64_t kRestorationBytes = 1 << 20;

// Each message has `message_bytes` at most together with its reply, unless it is one snapshot or
// one step. Fewer bytes also mean fewer sequences and steps. Not thread-safe.
class RestorationBuilder {
 public:
  RestorationBuilder(int64_t message_bytes, int64_t step_reply_bytes)
      : message_bytes_(message_bytes), step_reply_bytes_(step_reply_bytes) {}

  void Add(SequenceId id, v1::Snapshot snapshot, const Journal& journal);
  std::vector<v1::StreamRequest> Finish() &&;

 private:
  struct Group {
    std::vector<v1::StreamRequest> messages;
    int64_t bytes = 0;  // Of the last.
  };
  // A message has one turn of each sequence at most, one version of the model and one kind of step.
  using Key = std::tuple<int64_t, std::string, const Journal::Kind*>;

  int64_t BytesOf(const Journal::Run& run) const;
  // Runs that each fit a message.
  std::vector<Journal::Run> Cut(const Journal& journal) const;
  v1::StreamRequest& MessageWithRoom(const Key& key, int64_t bytes);

  int64_t message_bytes_, step_reply_bytes_;
  std::map<Key, Group> groups_;
};

}  // namespace rondo
