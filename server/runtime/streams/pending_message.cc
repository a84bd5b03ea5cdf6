#include "server/runtime/streams/pending_message.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <tuple>

#include "base/text.h"
#include "server/model/first_states.h"
#include "server/runtime/streams/joined_tensors.h"

namespace rondo {
namespace {

// What a reply needs for a snapshot or an error, besides the state and the model's name, at most.
constexpr int64_t kItemBytes = 256;

Result<std::shared_ptr<LoadedModel>> LeastLoaded(const Result<std::shared_ptr<const Version>>& at) {
  RONDO_TRY(at);
  RONDO_TRY(CheckHasSequences(*(*at)->model));
  return (*at)->Least(&Device::sequences);
}

// Whether two versions of a model are known to give outputs that one reply can hold.
bool HaveEqualOutputs(const Model& a, const Call& of_a, const Model& b, const Call& of_b) {
  if (of_a.outputs != of_b.outputs || a.signature.last_step != b.signature.last_step) return false;
  if (!of_a.by_name) return a.signature.output_size > 0;
  const auto equal = [](const Port& one, const Port& other) {
    return std::tie(one.name, one.type, one.shape) == std::tie(other.name, other.type, other.shape);
  };
  return a.is_stack() == b.is_stack() && a.signature.output_size > 0 &&
         std::ranges::equal(a.signature.outputs, b.signature.outputs, equal);
}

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

int64_t PendingMessage::SnapshotBytes(const Model& model) {
  return model.state_bytes() + model.signature.frame * SizeOf(DType::kF32) +
         std::ssize(model.name) + std::ssize(model.config) + kItemBytes;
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
    entries_.push_back({.id = id,
                        .sequence = &sequence,
                        .row = {.from = sequence.slot.index()},
                        .remainder = sequence.remainder});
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

void PendingMessage::Give(std::string_view state, Entry& entry) {
  entry.row.given = state;
  std::string after_reset = StateAfterReset(entry.sequence->slot.model().signature, state);
  if (after_reset.empty()) return;
  entry.sequence->after_reset = std::make_shared<const std::string>(std::move(after_reset));
}

Status PendingMessage::Open() {
  if (message_.opens.empty()) return {};
  const Result<std::shared_ptr<const Version>> version = context_.runtime.Find(context_.model);
  const int64_t count = std::ssize(message_.opens);
  std::string& states = given_.emplace_front();
  if (version) {
    const Model& model = *(*version)->model;
    RONDO_ASSIGN(states, Metered([&] {
                   return message_.first_inputs.empty()
                              ? FirstStates(model, message_.h0, message_.c0, count, context_.limits)
                              : JoinedFirstStates(model, message_.first_inputs, count,
                                                  context_.limits);
                 }));
  }
  const size_t bytes = states.size() / count;
  for (const auto [row, id] : std::views::enumerate(message_.opens)) {
    Entry* entry = Create(id, &StreamReply::opened, [&] { return LeastLoaded(version); });
    if (entry != nullptr) Give(std::string_view(states).substr(row * bytes, bytes), *entry);
  }
  return {};
}

void PendingMessage::Import() {
  for (const auto& [id, snapshot] : message_.imports) {
    Entry* entry = Create(id, &StreamReply::imported, [&] {
      return LeastLoaded(
          snapshot.and_then([&](const Snapshot& read) { return versions_.Of(read); }));
    });
    if (entry == nullptr) continue;
    if (Result<std::string> state =
            Metered([&] { return snapshot->StateFor(entry->sequence->slot.model()); })) {
      Give(given_.emplace_front(*std::move(state)), *entry);
      entry->sequence->position = snapshot->position;
      if (!snapshot->config) entry->sequence->position_without_config = snapshot->position;
      if (const std::optional<TensorView>& remainder = snapshot->remainder)
        entry->remainder = std::make_shared<const std::string>(remainder->bytes);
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
    entry->remainder = parent->remainder;
    entry->sequence->position = parent->sequence->position;
    entry->sequence->after_reset = parent->sequence->after_reset;
  }
}

void PendingMessage::Reset() {
  for (const SequenceId id : message_.resets) {
    Entry* entry = Find(id);
    if (entry == nullptr) continue;
    const std::shared_ptr<const std::string>& state = entry->sequence->after_reset;
    entry->resets = true;
    entry->remainder = nullptr;
    entry->row = {.given = state ? std::string_view(*state) : std::string_view()};
  }
}

Result<Call> PendingMessage::CheckChunks(const Model& model) const {
  const int64_t count = std::ssize(message_.chunks);
  const CallLimits& limits = context_.limits;
  if (const std::optional<TensorView>& x = message_.x) {
    RONDO_ASSIGN(Call call,
                 Call::CheckChunks(model, frames_ ? frames_->view() : *x, count, limits));
    if (frames_) call.reply_type = x->type;
    return call;
  }
  NamedViews inputs = message_.inputs.value_or(NamedViews());
  if (!frames_) return CheckJoinedChunks(model, inputs, message_.steps(), count, limits);
  inputs.begin()->second = frames_->view();
  return Call::CheckChunks(model, inputs, message_.steps(), count, limits);
}

const Result<Call>& PendingMessage::ChunksFor(const Model& model) {
  const auto found = std::ranges::find(chunks_, &model, &Chunks::model);
  if (found != chunks_.end()) return found->call;
  Chunks& chunks = chunks_.emplace_front(&model, Metered([&] { return CheckChunks(model); }));
  if (!chunks.call) return chunks.call;
  if (fed_ == nullptr) {
    fed_ = &chunks;
  } else if (!HaveEqualOutputs(model, *chunks.call, *fed_->model, *fed_->call)) {
    chunks.call = Invalid(
        "the sequence is on a version of the model whose y differs from an earlier chunk's; send "
        "it in a message of its own");
  }
  return chunks.call;
}

Result<PendingMessage::Entry*> PendingMessage::Claim(size_t chunk) {
  const SequenceId id = message_.chunks[chunk];
  Sequence* sequence = context_.sequences.Find(id, began_);
  if (sequence == nullptr) return std::unexpected(context_.sequences.Missing(id));
  Entry& entry = EntryOf(id, *sequence);
  if (std::exchange(entry.fed, true))
    return Invalid("sequence {} has two chunks in one message; join them", id);
  if (const int64_t at = sequence->position; message_.positions[chunk] != at) {
    return Fail(Code::kFailedPrecondition,
                "sequence {} is at position {}, so a chunk at {} is a {}", id, at,
                message_.positions[chunk], message_.positions[chunk] > at ? "gap" : "repeat");
  }
  entry.sent = message_.lengths[chunk];
  return entry.failed ? nullptr : &entry;
}

void PendingMessage::RefuseOtherFrames(std::span<Entry* const> fed, int64_t frame,
                                       const Result<int64_t>& width) {
  for (const Entry* entry : fed) {
    if (entry == nullptr) continue;
    const int64_t own = entry->sequence->slot.model().signature.frame;
    if (!width) {
      if (own > 0) Refuse(entry->id, width.error());
    } else if ((own > 0 ? own : *width) != frame) {
      Refuse(entry->id, {Code::kInvalidArgument,
                         "the sequence is on a version of the model whose frame differs from "
                         "another chunk's; send it in a message of its own"});
    }
  }
}

Status PendingMessage::CutFrames(std::span<Entry* const> fed) {
  const auto framed = std::ranges::find_if(fed, [](const Entry* entry) {
    return entry != nullptr && entry->sequence->slot.model().signature.frame > 0;
  });
  if (framed == fed.end()) return {};
  const Model& model = (*framed)->sequence->slot.model();
  const Result<int64_t> width = RowWidth(model, message_);
  RefuseOtherFrames(fed, model.signature.frame, width);
  if (!width) return {};
  std::vector<Remainder> remainders(fed.size());
  for (auto [remainder, entry] : std::views::zip(remainders, fed)) {
    if (entry != nullptr) remainder = entry->remainder;
  }
  // Whole frames need no copy.
  if (*width == model.signature.frame && *width > 1 &&
      std::ranges::all_of(remainders, std::logical_not())) {
    reply_.frames.assign(message_.lengths.begin(), message_.lengths.end());
    return {};
  }
  RONDO_ASSIGN(Frames frames,
               Metered([&] { return CutChunks(model, message_, remainders, context_.limits); }));
  for (auto [remainder, entry] : std::views::zip(remainders, fed)) {
    if (entry != nullptr) entry->remainder = std::move(remainder);
  }
  frames_ = std::move(frames.values);
  reply_.frames = std::move(frames.counts);
  message_.lengths = reply_.frames;
  return {};
}

Status PendingMessage::CheckChunk(const Entry& entry, size_t chunk, int64_t first) {
  const Model& model = entry.sequence->slot.model();
  const Result<Call>& call = ChunksFor(model);
  if (!call) return std::unexpected(call.error());
  return call->CheckTokenIds(model, static_cast<int64_t>(chunk), first, 1, message_.lengths[chunk]);
}

Status PendingMessage::Feed() {
  std::vector<Entry*> fed(message_.chunks.size());
  std::vector<Status> claimed(fed.size());  // So that errors come in the order of the chunks.
  for (size_t chunk = 0; chunk < fed.size(); ++chunk)
    claimed[chunk] = Claim(chunk).transform([&](Entry* entry) { fed[chunk] = entry; });
  RONDO_TRY(CutFrames(fed));
  int64_t first = 0;
  for (size_t chunk = 0; chunk < fed.size(); first += message_.lengths[chunk++]) {
    if (!claimed[chunk]) Refuse(message_.chunks[chunk], claimed[chunk].error());
    Entry* entry = fed[chunk];
    if (entry == nullptr || entry->failed) continue;
    if (const Status sound = CheckChunk(*entry, chunk, first); !sound) {
      Refuse(entry->id, sound.error());
      continue;
    }
    entry->length = message_.lengths[chunk];
    entry->row.chunk = static_cast<int64_t>(chunk);
    entry->row.first = first;
  }
  return {};
}

void PendingMessage::MakeGroups() {
  for (Entry& entry : entries_) {
    const bool changes =
        !entry.closes && (entry.origin != nullptr || entry.resets || entry.length > 0);
    if (entry.failed || !(changes || entry.fed || entry.row.exported)) continue;
    if (changes) entry.row.to = entry.sequence->slot.index();
    const std::shared_ptr<LoadedModel>& loaded = entry.sequence->slot.loaded();
    const auto group = std::ranges::find(groups_, loaded, &Group::loaded);
    (group == groups_.end() ? groups_.emplace_back(loaded) : *group).entries.push_back(&entry);
    if (entry.row.exported) reply_bytes_ += SnapshotBytes(loaded->model());
  }
}

Status PendingMessage::Plan() {
  if (!message_.model.empty() && message_.model != context_.model) {
    return Invalid("the message is for model {}, and this stream for {}; open another stream",
                   Quoted(message_.model), Quoted(context_.model));
  }
  RONDO_TRY(message_.Check(context_.limits));
  entries_.reserve(message_.opens.size() + message_.imports.size() + 2 * message_.forks.size() +
                   message_.resets.size() + message_.chunks.size() + message_.exports.size() +
                   message_.closes.size());
  RONDO_TRY(Open());
  Import();
  Fork();
  Reset();
  RONDO_TRY(Feed());
  for (const SequenceId id : message_.exports) {
    if (Entry* entry = Find(id)) entry->row.exported = true;
  }
  for (const SequenceId id : message_.closes) {
    if (Entry* entry = Find(id)) entry->closes = true;
  }
  MakeGroups();
  if (fed_ != nullptr) reply_bytes_ += fed_->call->ReplyBytes();
  return CheckReplyBytes(reply_bytes_, context_.limits);
}

Job PendingMessage::MakeJob(const Group& group) {
  const Model& model = group.loaded->model();
  const bool fed = std::ranges::any_of(group.entries, &Entry::fed);
  Job job{.call = fed ? *ChunksFor(model) : Call::WithoutSteps(model, context_.limits),
          .loaded = group.loaded};
  Call& call = job.call;
  call.lengths.reserve(group.entries.size());
  call.stream_rows.reserve(group.entries.size());
  for (const Entry* entry : group.entries) call.AddRow(entry->row, entry->length);
  call.bytes = message_.bytes + (frames_ ? std::ssize(frames_->bytes) : 0) + reply_bytes_;
  return job;
}

std::vector<Job> PendingMessage::Begin(Clock::time_point now) {
  began_ = now;
  reply_.accepted = Plan();
  versions_.Release();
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
  for (auto& [row, error] : group.outcome->failed_rows) {
    Refuse(group.entries[row]->id, std::move(error));
  }
  NoteExecution(group);
  if (CollectOutputs(group)) return CollectSnapshots(group);
  // Two graphs, of which one declared its outputs wrongly. These sequences have moved on.
  for (Entry* entry : group.entries) {
    Refuse(entry->id, {Code::kFailedPrecondition,
                       "its version's y differs from another chunk's, and the sequence is closed"});
    entry->lost = true;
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
    for (const Entry* entry : group.entries) {
      if (!entry->fed) continue;
      CopyRows(from.second, last_step ? entry->row.chunk : entry->row.first,
               last_step ? 1 : entry->length, to.second);
    }
  }
  return true;
}

void PendingMessage::CollectSnapshots(const Group& group) {
  const Model& model = group.loaded->model();
  std::string_view states = group.outcome->states;
  const size_t bytes = states.empty() ? 0 : model.state_bytes();
  for (const Entry* entry : group.entries) {
    if (!entry->row.exported) continue;
    if (!entry->failed) {
      const int64_t position = entry->sequence->position + entry->sent;
      const std::string_view remainder = entry->remainder ? *entry->remainder : std::string_view();
      reply_.snapshots.emplace_back(entry->id, Snapshot::Of(model, position, states, remainder));
      if (position == entry->sequence->position_without_config)
        reply_.snapshots.back().second.config.reset();
    }
    states.remove_prefix(bytes);
  }
}

void PendingMessage::ShapeOutputs() {
  if (reply_.outputs.empty()) return reply_.frames.clear();
  if (message_.inputs) return JoinOutputs(*fed_->model, reply_.outputs);
  reply_.y = std::move(reply_.outputs.extract("y").mapped());
}

void PendingMessage::SettleEntry(const Entry& entry, Clock::time_point now) {
  entry.sequence->Release(now);
  if (!entry.failed) {
    entry.sequence->position += entry.sent;
    entry.sequence->remainder = entry.remainder;
    reply_.chunks += entry.fed;
    if (entry.origin != nullptr) ++(reply_.*entry.origin);
  }
  if (entry.failed ? entry.origin != nullptr || entry.lost : entry.closes)
    context_.sequences.Remove(entry.id);
}

void PendingMessage::Settle(Clock::time_point now) {
  for (Group& group : groups_) Collect(group);
  ShapeOutputs();
  for (const Entry& entry : entries_) SettleEntry(entry, now);
  reply_.duration = now - arrived_;
}

}  // namespace rondo
