// The part of PendingMessage from its jobs' outcomes to its reply.
#include <algorithm>
#include <ranges>

#include "base/prefetch.h"
#include "server/runtime/streams/joined_tensors.h"
#include "server/runtime/streams/pending_message.h"

namespace rondo {
namespace {

bool HaveEqualLayouts(const NamedTensors& a, const NamedTensors& b) {
  return std::ranges::equal(a, b, [](const auto& one, const auto& other) {
    return one.first == other.first && one.second.type == other.second.type &&
           one.second.shape == other.second.shape;
  });
}

// Copies `count` places along the first axis, from `first` on.
void CopyRows(const Tensor& from, int64_t first, int64_t count, Tensor& to) {
  const int64_t bytes = std::ssize(from.bytes) / std::max<int64_t>(from.shape[0], 1);
  from.bytes.copy(to.bytes.data() + first * bytes, count * bytes, first * bytes);
}

}  // namespace

void PendingMessage::Record(size_t job, Result<Outcome> outcome) {
  auto running = groups_ | std::views::filter([](const Group& group) { return group.rows > 0; });
  std::ranges::next(running.begin(), static_cast<ptrdiff_t>(job))->outcome = std::move(outcome);
  --unrecorded_;
}

void PendingMessage::Collect(Group& group) {
  if (!group.outcome) {
    for (const Entry& entry : RowsOf(group)) Refuse(SequenceOf(entry).id, group.outcome.error());
    return;
  }
  std::span failed = group.outcome->failed_rows;
  for (int64_t row = 0; const Entry& entry : RowsOf(group)) {
    if (failed.empty()) break;
    if (failed.front().first != row++) continue;
    Refuse(SequenceOf(entry).id, std::move(failed.front().second));
    failed = failed.subspan(1);
  }
  NoteExecution(group);
  if (CollectOutputs(group)) return;
  // Two graphs, of which one declared its outputs wrongly. These sequences have moved on.
  for (Entry& entry : RowsOf(group)) {
    Refuse(SequenceOf(entry).id,
           {Code::kFailedPrecondition,
            "its version's y differs from another chunk's, and the sequence is closed"});
    entry.lost = true;
  }
}

void PendingMessage::NoteExecution(const Group& group) {
  const auto time = [](const Outcome& of) { return of.queue_time + of.compute_time; };
  if (reply_.outcome != nullptr && time(*group.outcome) <= time(*reply_.outcome)) return;
  reply_.model = &group.loaded->model();
  reply_.outcome = &*group.outcome;
}

// Each job's outputs have the whole message's shapes, and hold that job's rows.
bool PendingMessage::CollectOutputs(Group& group) {
  NamedTensors outputs = std::move(group.outcome->tensors);
  if (outputs.empty()) return true;
  const Model& model = group.loaded->model();
  if (message_.inputs) {
    outputs = ChunksFor(model)->ReadOutputs(model, std::move(outputs)) | std::views::as_rvalue |
              std::ranges::to<NamedTensors>();
  }
  if (reply_.outputs.empty()) {
    reply_.outputs = std::move(outputs);
    return true;
  }
  if (!HaveEqualLayouts(outputs, reply_.outputs)) return false;
  const bool last_step = model.signature.last_step;
  for (auto [from, to] : std::views::zip(outputs, reply_.outputs)) {
    for (const Entry& entry : RowsOf(group)) {
      if (!entry.fed) continue;
      CopyRows(from.second, last_step ? entry.chunk : entry.first, last_step ? 1 : Length(entry),
               to.second);
    }
  }
  return true;
}

void PendingMessage::CollectSnapshots(const Group& group) {
  if (message_.exports.empty() || !group.outcome) return;
  const Model& model = group.loaded->model();
  std::string_view states = group.outcome->states;
  const size_t bytes = states.empty() ? 0 : model.state_bytes();
  reply_.snapshots.reserve(message_.exports.size());
  for (Entry& entry : RowsOf(group)) {
    if (!entry.exported) continue;
    if (!entry.failed) {
      const Sequence& sequence = SequenceOf(entry);
      const int64_t position = sequence.position + Sent(entry);
      // The snapshot views it, and a later message may replace the sequence's own.
      reply_.snapshots.emplace_back(
          sequence.id, Snapshot::Of(model, position, states, ExtraOf(entry).remainder));
      if (position == DetailsOf(entry).position_without_config)
        reply_.snapshots.back().second.config.reset();
    }
    states.remove_prefix(bytes);
  }
}

void PendingMessage::NotePart(const Group& group) {
  const int64_t version = group.loaded->model().version;
  const auto found = std::ranges::find(reply_.parts, version, &StreamReply::Part::version);
  StreamReply::Part& part =
      found == reply_.parts.end() ? reply_.parts.emplace_back(version) : *found;
  part.chunks += group.chunks_run;
  reply_.chunks += group.chunks_run;
  const Outcome& outcome = *group.outcome;
  if (outcome.queue_time + outcome.compute_time < part.queue_time + part.compute_time) return;
  part.queue_time = outcome.queue_time;
  part.compute_time = outcome.compute_time;
}

void PendingMessage::ShapeOutputs() {
  if (reply_.outputs.empty()) return reply_.frames.clear();
  if (audio_) return FinishAudio();
  if (message_.inputs) return JoinOutputs(*fed_->model, reply_.outputs);
  reply_.y = std::move(reply_.outputs.extract("y").mapped());
}

inline void PendingMessage::SettleEntry(const Entry& entry, Clock::time_point now) {
  Sequence& sequence = SequenceOf(entry);
  sequence.Release(now);
  const bool is_new = entry.origin != Origin::kEarlier;
  if (!entry.failed) {
    sequence.position += Sent(entry);
    if (entry.extra != kNone) DetailsOf(entry).remainder = extras_[entry.extra].remainder;
    groups_[entry.group].chunks_run += entry.fed;
    if (is_new) {
      reply_.opened += entry.origin == Origin::kOpened;
      reply_.imported += entry.origin == Origin::kImported;
      reply_.forked += entry.origin == Origin::kForked;
    }
  }
  if (entry.failed ? is_new || entry.lost : entry.closes) context_.sequences.Remove(sequence.id);
}

void PendingMessage::Settle(Clock::time_point now) {
  PrefetchAll(std::span(entries_));
  context_.sequences.Prefetch(entries_.size());
  for (Group& group : groups_) {
    if (group.rows > 0) Collect(group);
  }
  ShapeOutputs();
  for (const Group& group : groups_) {
    if (group.rows > 0) CollectSnapshots(group);
  }
  for (const Entry& entry : entries_) SettleEntry(entry, now);
  for (const Group& group : groups_) {
    if (group.chunks_run > 0) NotePart(group);
  }
}

}  // namespace rondo
