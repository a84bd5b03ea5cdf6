#include "server/runtime/streams/pending_message.h"

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>

#include "base/text.h"
#include "server/model/first_states.h"

namespace rondo {
namespace {

// What a reply needs for a snapshot or an error, besides the state and the model's name, at most.
constexpr int64_t kItemBytes = 256;

// Enough of a hash to tell versions apart.
std::string_view Short(std::string_view hash) { return hash.substr(0, 12); }

Result<std::shared_ptr<LoadedModel>> LeastLoaded(const Result<std::shared_ptr<const Version>>& at) {
  RONDO_TRY(at);
  RONDO_TRY(CheckHasSequences(*(*at)->model));
  return (*at)->Least(&Device::sequences);
}

}  // namespace

int64_t PendingMessage::SnapshotBytes(const Model& model) {
  return model.state_bytes() + std::ssize(model.name) + kItemBytes;
}

bool PendingMessage::MustWait() const {
  return message_.AnyId([&](SequenceId id) { return context_.sequences.IsBusy(id); });
}

void PendingMessage::Refuse(SequenceId id, Error error) {
  if (!failed_.insert(id).second) return;
  Sequence* sequence = context_.sequences.Find(id, began_);
  if (sequence != nullptr) EntryOf(id, *sequence).failed = true;
  reply_.errors.emplace_back(id, std::move(error));
}

PendingMessage::Entry& PendingMessage::EntryOf(SequenceId id, Sequence& sequence) {
  if (sequence.entry == Sequence::kIdle) {
    sequence.entry = static_cast<int32_t>(entries_.size());
    entries_.push_back({.id = id, .sequence = &sequence, .row = {.from = sequence.slot.index()}});
  }
  return entries_[sequence.entry];
}

PendingMessage::Entry* PendingMessage::Find(SequenceId id) {
  Sequence* sequence = context_.sequences.Find(id, began_);
  if (sequence == nullptr) {
    Refuse(id, context_.sequences.Missing(id));
    return nullptr;
  }
  Entry& entry = EntryOf(id, *sequence);
  return entry.failed ? nullptr : &entry;
}

PendingMessage::Entry* PendingMessage::Create(SequenceId id, int64_t StreamReply::* origin,
                                              const auto& loaded) {
  if (failed_.contains(id)) return nullptr;
  Result<Slot> slot = context_.sequences.Find(id, began_) == nullptr
                          ? loaded().and_then(std::bind_back(Slot::Take, context_.quota))
                          : Fail(Code::kAlreadyExists, "sequence {} is open already", id);
  if (!slot) {
    Refuse(id, slot.error());
    return nullptr;
  }
  Entry& entry = EntryOf(id, context_.sequences.Add(id, *std::move(slot)));
  entry.origin = origin;
  entry.row.from = StreamRow::kNoSlot;
  return &entry;
}

Status PendingMessage::Open() {
  if (message_.opens.empty()) {
    return message_.h0 || message_.c0 ? Invalid("the opens have a state, but no ids") : Status();
  }
  const Result<std::shared_ptr<const Version>> version = context_.runtime.Find(context_.model);
  std::string& states = given_.emplace_back();
  if (version) {
    RONDO_ASSIGN(states, FirstStates(*(*version)->model, message_.h0, message_.c0,
                                     std::ssize(message_.opens), context_.limits));
  }
  const size_t bytes = states.size() / message_.opens.size();
  for (const auto [row, id] : std::views::enumerate(message_.opens)) {
    Entry* entry = Create(id, &StreamReply::opened, [&] { return LeastLoaded(version); });
    if (entry != nullptr) entry->row.given = std::string_view(states).substr(row * bytes, bytes);
  }
  return {};
}

Result<std::shared_ptr<const Version>> PendingMessage::FindVersion(const Snapshot& snapshot) const {
  Result<std::shared_ptr<const Version>> served = context_.runtime.Find(context_.model);
  if (served && (*served)->model->identity.hash == snapshot.model_hash) return served;
  for (std::shared_ptr<const Version>& retired : context_.runtime.Retired(context_.model)) {
    if (retired->model->identity.hash == snapshot.model_hash) return std::move(retired);
  }
  RONDO_TRY(served);
  const Model& model = *(*served)->model;
  return Fail(
      Code::kFailedPrecondition,
      "the snapshot is of model {} version {} (hash {}); this server has {} version {} (hash {})",
      Quoted(snapshot.model), snapshot.model_version, Quoted(Short(snapshot.model_hash)),
      Quoted(model.name), model.version, Quoted(Short(model.identity.hash)));
}

void PendingMessage::Import() {
  for (const auto& [id, snapshot] : message_.imports) {
    Entry* entry = Create(id, &StreamReply::imported, [&] {
      return LeastLoaded(
          snapshot.and_then([&](const Snapshot& read) { return FindVersion(read); }));
    });
    if (entry == nullptr) continue;
    if (Result<std::string> state = snapshot->StateFor(entry->sequence->slot.model())) {
      entry->row.given = given_.emplace_back(*std::move(state));
      entry->sequence->position = snapshot->position;
    } else {
      Refuse(id, state.error());
    }
  }
}

void PendingMessage::Fork() {
  for (const auto [id, parent_id] : std::views::zip(message_.forks, message_.parents)) {
    const Entry* parent = nullptr;
    Entry* entry = Create(id, &StreamReply::forked, [&]() -> Result<std::shared_ptr<LoadedModel>> {
      Sequence* found = context_.sequences.Find(parent_id, began_);
      if (found == nullptr) return std::unexpected(context_.sequences.Missing(parent_id));
      parent = &EntryOf(parent_id, *found);
      if (!parent->failed) return found->slot.loaded();
      return Fail(Code::kFailedPrecondition, "the parent, {}, has an error", parent_id);
    });
    if (entry == nullptr) continue;
    entry->row = parent->row;
    entry->sequence->position = parent->sequence->position;
  }
}

Status PendingMessage::CheckChunk(const Entry& entry, size_t chunk, int64_t first) {
  const TensorView& x = *message_.x;  // NOLINT(bugprone-unchecked-optional-access): by Check.
  const Model& model = entry.sequence->slot.model();
  if (entry.fed) return Invalid("sequence {} has two chunks in one message; join them", entry.id);
  if (const int64_t at = entry.sequence->position; message_.positions[chunk] != at) {
    return Fail(Code::kFailedPrecondition,
                "sequence {} is at position {}, so a chunk at {} is a {}", entry.id, at,
                message_.positions[chunk], message_.positions[chunk] > at ? "gap" : "repeat");
  }
  if (&model != fed_model_) {
    RONDO_ASSIGN(Call chunks,
                 Call::CheckChunks(model, x, std::ssize(message_.chunks), context_.limits));
    if (fed_model_ != nullptr &&
        (chunks.outputs != chunks_.outputs || model.signature.output_size == 0 ||
         model.signature.last_step != fed_model_->signature.last_step)) {
      return Invalid(
          "sequence {} is on a version of the model whose y differs from an earlier "
          "chunk's; send it in a message of its own",
          entry.id);
    }
    fed_model_ = &model;
    chunks_ = std::move(chunks);
  }
  return chunks_.CheckTokenIds(model, static_cast<int64_t>(chunk), first, 1,
                               message_.lengths[chunk]);
}

void PendingMessage::Feed() {
  int64_t first = 0;
  for (size_t chunk = 0; chunk < message_.chunks.size(); first += message_.lengths[chunk++]) {
    Entry* entry = Find(message_.chunks[chunk]);
    if (entry == nullptr) continue;
    if (const Status sound = CheckChunk(*entry, chunk, first); !sound) {
      Refuse(entry->id, sound.error());
      continue;
    }
    entry->fed = true;
    entry->length = message_.lengths[chunk];
    entry->row.chunk = static_cast<int64_t>(chunk);
    entry->row.first = first;
  }
}

Status PendingMessage::Plan() {
  if (!message_.model.empty() && message_.model != context_.model) {
    return Invalid("the message is for model {}, and this stream for {}; open another stream",
                   Quoted(message_.model), Quoted(context_.model));
  }
  RONDO_TRY(message_.Check(context_.limits));
  entries_.reserve(message_.opens.size() + message_.imports.size() + 2 * message_.forks.size() +
                   message_.chunks.size() + message_.exports.size() + message_.closes.size());
  RONDO_TRY(Open());
  Import();
  Fork();
  Feed();
  for (const SequenceId id : message_.exports) {
    if (Entry* entry = Find(id)) entry->row.exported = true;
  }
  for (const SequenceId id : message_.closes) {
    if (Entry* entry = Find(id)) entry->closes = true;
  }
  for (Entry& entry : entries_) {
    const bool changes = !entry.closes && (entry.origin != nullptr || entry.length > 0);
    if (entry.failed || !(changes || entry.fed || entry.row.exported)) continue;
    if (changes) entry.row.to = entry.sequence->slot.index();
    const std::shared_ptr<LoadedModel>& loaded = entry.sequence->slot.loaded();
    const auto group = std::ranges::find(groups_, loaded, &Group::loaded);
    (group == groups_.end() ? groups_.emplace_back(loaded) : *group).entries.push_back(&entry);
    if (entry.row.exported) reply_bytes_ += SnapshotBytes(loaded->model());
  }
  reply_bytes_ += chunks_.ReplyBytes();
  return CheckReplyBytes(reply_bytes_, context_.limits);
}

Job PendingMessage::MakeJob(const Group& group) const {
  Job job{.loaded = group.loaded};
  Call& call = job.call;
  const Model& model = group.loaded->model();
  call = Call::WithoutSteps(model, context_.limits);
  if (message_.x && std::ranges::any_of(group.entries, &Entry::fed)) {
    // CheckChunk has seen it pass.
    call = &model == fed_model_ ? chunks_
                                : *Call::CheckChunks(model, *message_.x,
                                                     std::ssize(message_.chunks), context_.limits);
  }
  call.lengths.reserve(group.entries.size());
  call.stream_rows.reserve(group.entries.size());
  for (const Entry* entry : group.entries) call.AddRow(entry->row, entry->length);
  call.bytes = message_.bytes + reply_bytes_;
  return job;
}

std::vector<Job> PendingMessage::Begin(Clock::time_point now) {
  began_ = now;
  reply_.accepted = Plan();
  if (!reply_.accepted) {
    for (Entry& entry : entries_) entry.failed = true;
    reply_.errors.clear();
    groups_.clear();
    reply_bytes_ = 0;
  }
  std::vector<Job> jobs(groups_.size());
  std::ranges::transform(groups_, jobs.begin(), [&](const Group& at) { return MakeJob(at); });
  unrecorded_ = jobs.size();
  reply_bytes_ += std::ssize(reply_.errors) * kItemBytes;
  return jobs;
}

void PendingMessage::Record(size_t job, Result<Outcome> outcome) {
  groups_[job].outcome = std::move(outcome);
  --unrecorded_;
}

void PendingMessage::Collect(Group& group) {
  if (!group.outcome) {
    for (const Entry* entry : group.entries) Refuse(entry->id, group.outcome.error());
    return;
  }
  Outcome& outcome = *group.outcome;
  for (auto& [row, error] : outcome.failed_rows) Refuse(group.entries[row]->id, std::move(error));
  const Model& model = group.loaded->model();
  const auto time = [](const Outcome& of) { return of.queue_time + of.compute_time; };
  if (reply_.outcome == nullptr || time(outcome) > time(*reply_.outcome)) {
    reply_.model = &model;
    reply_.outcome = &outcome;
  }
  // Each job's y has the whole message's shape, and holds that job's rows.
  const auto y = outcome.tensors.find("y");
  const bool merges = y != outcome.tensors.end() && reply_.y;
  if (merges &&
      y->second.shape != reply_.y->shape) {  // Two graphs, of which one declared it wrongly.
    for (Entry* entry : group.entries) {
      Refuse(entry->id,
             {Code::kFailedPrecondition,
              "its version's y differs from another chunk's, and the sequence is closed"});
      entry->lost = true;
    }
    return;
  }
  if (y != outcome.tensors.end() && !merges) reply_.y = std::move(y->second);
  const size_t state_bytes = model.state_bytes();
  size_t exported = 0;
  for (const Entry* entry : group.entries) {
    if (merges && reply_.y && entry->fed) {
      const int64_t row = reply_.y->shape[1] * SizeOf(reply_.y->type);
      const int64_t first = (model.signature.last_step ? entry->row.chunk : entry->row.first) * row;
      std::copy_n(y->second.bytes.data() + first,
                  (model.signature.last_step ? 1 : entry->length) * row,
                  reply_.y->bytes.data() + first);
    }
    if (!entry->row.exported) continue;
    const std::string_view state =
        std::string_view(outcome.states).substr(exported++ * state_bytes, state_bytes);
    if (entry->failed) continue;
    reply_.snapshots.emplace_back(
        entry->id, Snapshot::Of(model, entry->sequence->position + entry->length, state));
  }
}

void PendingMessage::Settle(Clock::time_point now) {
  for (Group& group : groups_) Collect(group);
  for (const Entry& entry : entries_) {
    entry.sequence->entry = Sequence::kIdle;
    entry.sequence->used = now;
    if (!entry.failed) {
      entry.sequence->position += entry.length;
      reply_.chunks += entry.fed;
      if (entry.origin != nullptr) ++(reply_.*entry.origin);
    }
    if (entry.failed ? entry.origin != nullptr || entry.lost : entry.closes)
      context_.sequences.Remove(entry.id);
  }
  reply_.duration = now - arrived_;
}

}  // namespace rondo
