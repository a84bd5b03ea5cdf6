#include "client/cpp/restoration.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

// What a sequence counts as in a message, at least.
constexpr int64_t kSequenceBytes = 1024;

}  // namespace

int64_t RestorationBuilder::BytesOf(const Journal::Run& run) const {
  return std::ssize(run.bytes) + run.steps * std::max<int64_t>(step_reply_bytes_, 1);
}

std::vector<Journal::Run> RestorationBuilder::Cut(const Journal& journal) const {
  std::vector<Journal::Run> pieces;
  for (const Journal::Run& run : journal.Runs()) {
    const int64_t step_bytes = std::ssize(run.bytes) / run.steps;
    const int64_t most = std::max<int64_t>(message_bytes_ / (BytesOf(run) / run.steps), 1);
    for (int64_t first = 0; first < run.steps; first += most) {
      const int64_t steps = std::min(most, run.steps - first);
      pieces.push_back({run.kind, steps, run.bytes.substr(first * step_bytes, steps * step_bytes)});
    }
  }
  return pieces;
}

v1::StreamRequest& RestorationBuilder::MessageWithRoom(const Key& key, int64_t bytes) {
  Group& group = groups_[key];
  bytes = std::max(bytes, kSequenceBytes);
  if (group.messages.empty() || group.bytes + bytes > message_bytes_) {
    group.messages.emplace_back();
    group.bytes = 0;
  }
  group.bytes += bytes;
  return group.messages.back();
}

void RestorationBuilder::Add(SequenceId id, v1::Snapshot snapshot, const Journal& journal) {
  const auto snapshot_bytes = static_cast<int64_t>(snapshot.ByteSizeLong());
  std::vector<Journal::Run> pieces = Cut(journal);
  if (pieces.empty() || snapshot_bytes + BytesOf(pieces[0]) > message_bytes_)
    pieces.emplace(pieces.begin());
  int64_t position = snapshot.position();
  const std::string hash = snapshot.model_hash();
  for (const auto [turn, piece] : std::views::enumerate(pieces)) {
    v1::StreamRequest& message = MessageWithRoom({turn, hash, piece.kind},
                                                 BytesOf(piece) + (turn == 0 ? snapshot_bytes : 0));
    if (turn == 0) {
      v1::SequenceSnapshot& added = *message.add_imports();
      added.set_id(id);
      added.mutable_snapshot()->Swap(&snapshot);
    }
    if (piece.steps == 0) continue;
    v1::Chunks& chunks = *message.mutable_chunks();
    chunks.add_ids(id);
    chunks.add_positions(std::exchange(position, position + piece.steps));
    chunks.add_lengths(piece.steps);
    UnpackSteps(piece, chunks);
  }
}

std::vector<v1::StreamRequest> RestorationBuilder::Finish() && {
  std::vector<v1::StreamRequest> messages;
  for (Group& group : groups_ | std::views::values) {
    std::ranges::move(group.messages, std::back_inserter(messages));
  }
  return messages;
}

}  // namespace rondo
