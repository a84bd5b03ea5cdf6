#include "server/runtime/streams/pending_message.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <ranges>
#include <tuple>

#include "base/text.h"
#include "server/model/first_states.h"
#include "server/runtime/streams/device_choice.h"
#include "server/runtime/streams/joined_tensors.h"

namespace rondo {
namespace {

// What a reply needs for a snapshot or an error, besides the state and the model's name, at most.
constexpr int64_t kItemBytes = 256;

Result<Slot> SlotOn(const ImportedVersions::Found& version, const PendingMessage::Context& of) {
  RONDO_TRY(version);
  return TakeSlot(**version, of.sequences.latest_device(), of.quota);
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

}  // namespace

int64_t PendingMessage::SnapshotBytes(const Model& model) {
  const int64_t kept =
      model.pipeline ? AudioProgress::MostKeptValues(*model.pipeline) : model.signature.frame;
  return model.state_bytes() + kept * SizeOf(DType::kF32) + std::ssize(model.name) +
         std::ssize(model.config) + kItemBytes;
}

PendingMessage::Extra& PendingMessage::ExtraOf(Entry& entry) {
  if (entry.extra == kNone) {
    entry.extra = static_cast<int32_t>(extras_.size());
    extras_.push_back({.remainder = DetailsOf(entry).remainder});
  }
  return extras_[entry.extra];
}

const Remainder& PendingMessage::RemainderOf(const Entry& entry) const {
  return entry.extra == kNone ? DetailsOf(entry).remainder : extras_[entry.extra].remainder;
}

void PendingMessage::Refuse(SequenceId id, Error error) {
  if (!failed_.insert(id).second) return;
  if (Sequence* sequence = context_.sequences.Find(id, began_)) {
    EntryOf(*sequence).failed = true;
    reply_.errors_by_version.emplace_back(sequence->model().version, error.code);
  }
  reply_.errors.emplace_back(id, std::move(error));
}

inline int32_t PendingMessage::GroupOf(const LoadedModel* loaded) {
  int32_t index = 0;
  for (const Group& group : groups_) {
    if (group.address == loaded) return index;
    ++index;
  }
  groups_.emplace_back(loaded);
  return index;
}

[[gnu::always_inline]] inline PendingMessage::Entry& PendingMessage::EntryOf(Sequence& sequence) {
  if (sequence.entry != Sequence::kIdle) return entries_[sequence.entry];
  sequence.entry = static_cast<int32_t>(entries_.size());
  Entry& entry = entries_.emplace_back();
  entry.from = sequence.slot;
  entry.sequence = context_.sequences.IndexOf(sequence);
  entry.group = GroupOf(sequence.loaded);
  return entry;
}

PendingMessage::Entry* PendingMessage::Find(SequenceId id) {
  Sequence* sequence = context_.sequences.Find(id, began_);
  if (sequence == nullptr) {
    Refuse(id, context_.sequences.Missing(id));
    return nullptr;
  }
  Entry& entry = EntryOf(*sequence);
  return entry.failed ? nullptr : &entry;
}

PendingMessage::Entry* PendingMessage::Create(SequenceId id, Origin origin, const auto& take_slot) {
  if (failed_.contains(id)) return nullptr;
  Result<Slot> slot = context_.sequences.Find(id, began_) == nullptr
                          ? take_slot()
                          : Fail(Code::kAlreadyExists, "sequence {} is open already", id);
  if (!slot) {
    Refuse(id, slot.error());
    return nullptr;
  }
  Entry& entry = EntryOf(context_.sequences.Add(id, *std::move(slot)));
  entry.origin = origin;
  entry.from = StreamRow::kNoSlot;
  return &entry;
}

void PendingMessage::Give(std::string_view state, Entry& entry) {
  if (!state.empty()) ExtraOf(entry).given = state;
  std::string after_reset = StateAfterReset(SequenceOf(entry).model().signature, state);
  if (after_reset.empty()) return;
  DetailsOf(entry).after_reset = std::make_shared<const std::string>(std::move(after_reset));
}

Result<PendingMessage::Beginnings> PendingMessage::BeginningsOn(const Model& model) {
  const int64_t count = std::ssize(message_.opens);
  const NamedViews& named = message_.first_inputs;
  Beginnings beginnings;
  if (model.pipeline && !named.empty()) {
    RONDO_ASSIGN(beginnings.remainders, FirstRemainders(model, named, count));
    return beginnings;
  }
  RONDO_ASSIGN(std::string states, Metered([&] {
                 return named.empty()
                            ? FirstStates(model, message_.h0, message_.c0, count, context_.limits)
                            : JoinedFirstStates(model, named, count, context_.limits);
               }));
  beginnings.states = given_.emplace_front(std::move(states));
  return beginnings;
}

Status PendingMessage::Open() {
  std::vector<ImportedVersions::Found> versions;  // Of each open.
  std::map<const Version*, Result<Beginnings>> beginnings;
  versions.reserve(message_.opens.size());
  while (versions.size() < message_.opens.size()) {
    const auto& version =
        versions.emplace_back(context_.runtime.Assign({context_.model, context_.version}));
    if (version && !beginnings.contains(version->get()))
      beginnings.emplace(version->get(), BeginningsOn(*(*version)->model));
  }
  const auto note = [&](const Version& version, const Error& error) {
    reply_.errors_by_version.emplace_back(version.model->version, error.code);
  };
  // States that fit no version are a fault of the whole message.
  if (!beginnings.empty() &&
      std::ranges::none_of(beginnings, [](const auto& on) { return on.second.has_value(); })) {
    for (const auto& [version, refused] : beginnings) note(*version, refused.error());
    return std::unexpected(beginnings.begin()->second.error());
  }
  for (size_t row = 0; row < versions.size(); ++row) {
    const ImportedVersions::Found& version = versions[row];
    Entry* entry = Create(message_.opens[row], Origin::kOpened, [&]() -> Result<Slot> {
      RONDO_TRY(version);
      Result<Slot> slot = beginnings.at(version->get()).and_then([&](const Beginnings& /*fit*/) {
        return SlotOn(version, context_);
      });
      if (!slot) note(**version, slot.error());
      return slot;
    });
    if (entry == nullptr) continue;
    const auto& [states, remainders] = *beginnings.at(version->get());
    const size_t bytes = states.size() / versions.size();
    Give(states.substr(row * bytes, bytes), *entry);
    if (!remainders.empty()) ExtraOf(*entry).remainder = remainders[row];
  }
  return {};
}

void PendingMessage::Import(const ImportedVersions& versions) {
  for (const auto& [id, snapshot] : message_.imports) {
    Entry* entry = Create(id, Origin::kImported, [&] {
      return SlotOn(snapshot.and_then([&](const Snapshot& read) { return versions.Of(read); }),
                    context_);
    });
    if (entry == nullptr) continue;
    Sequence& sequence = SequenceOf(*entry);
    if (Result<std::string> state = Metered([&] { return snapshot->StateFor(sequence.model()); })) {
      Give(given_.emplace_front(*std::move(state)), *entry);
      sequence.position = snapshot->position;
      if (!snapshot->config) DetailsOf(*entry).position_without_config = snapshot->position;
      if (Remainder remainder = snapshot->CopyRemainder())
        ExtraOf(*entry).remainder = std::move(remainder);
    } else {
      Refuse(id, state.error());
    }
  }
}

void PendingMessage::Fork() {
  for (const auto [id, parent_id] : std::views::zip(message_.forks, message_.parents)) {
    Entry* parent = nullptr;
    Entry* entry = Create(id, Origin::kForked, [&]() -> Result<Slot> {
      Sequence* found = context_.sequences.Find(parent_id, began_);
      if (found == nullptr) return std::unexpected(context_.sequences.Missing(parent_id));
      parent = &EntryOf(*found);
      if (!parent->failed)
        return Slot::Take(context_.sequences.Share(found->loaded), context_.quota);
      return Fail(Code::kFailedPrecondition, "the parent, {}, has an error", parent_id);
    });
    if (entry == nullptr) continue;
    entry->from = parent->from;
    Extra extra = ExtraOf(*parent);
    ExtraOf(*entry) = std::move(extra);
    SequenceOf(*entry).position = SequenceOf(*parent).position;
    DetailsOf(*entry).after_reset = DetailsOf(*parent).after_reset;
  }
}

void PendingMessage::Reset() {
  for (const SequenceId id : message_.resets) {
    Entry* entry = Find(id);
    if (entry == nullptr) continue;
    const std::shared_ptr<const std::string>& state = DetailsOf(*entry).after_reset;
    entry->resets = true;
    entry->from = StreamRow::kNoSlot;
    Extra& extra = ExtraOf(*entry);
    extra = {state ? std::string_view(*state) : std::string_view(), AfterReset(extra.remainder)};
  }
}

Result<Call> PendingMessage::CheckChunks(const Model& model) const {
  const int64_t count = std::ssize(message_.chunks);
  const CallLimits& limits = context_.limits;
  if (audio_) {
    const TensorView frames = audio_->frames();
    return Call::CheckChunks(model, {{Pipeline::kInput, frames}}, frames.shape[0], count, limits);
  }
  if (const std::optional<TensorView>& x = message_.x) {
    RONDO_ASSIGN(Call call,
                 Call::CheckChunks(model, frames_ ? frames_->view() : *x, count, limits));
    if (frames_) call.reply_type = x->type;
    return call;
  }
  NamedViews inputs = message_.inputs.value_or(NamedViews());
  const int64_t steps = std::ranges::fold_left(lengths_, int64_t{0}, std::plus());
  if (!frames_) return CheckJoinedChunks(model, inputs, steps, count, limits);
  inputs.begin()->second = frames_->view();
  return Call::CheckChunks(model, inputs, steps, count, limits);
}

Result<Call>& PendingMessage::ChunksFor(const Model& model) {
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

Error PendingMessage::WhyUnclaimed(size_t chunk, const Sequence* sequence, bool twice) const {
  const SequenceId id = message_.chunks[chunk];
  if (sequence == nullptr) return context_.sequences.Missing(id);
  if (twice) return Invalid("sequence {} has two chunks in one message; join them", id).error();
  const int64_t at = sequence->position, given = message_.positions[chunk];
  return {Code::kFailedPrecondition,
          Format("sequence {} is at position {}, so a chunk at {} is a {}", id, at, given,
                 given > at ? "gap" : "repeat")};
}

std::vector<PendingMessage::Entry*> PendingMessage::Claim(ChunkErrors& errors) {
  std::vector<Entry*> fed(message_.chunks.size());
  for (size_t chunk = 0; chunk < fed.size(); ++chunk) {
    Sequence* sequence = context_.sequences.Find(message_.chunks[chunk], began_);
    Entry* entry = sequence != nullptr ? &EntryOf(*sequence) : nullptr;
    const bool twice = entry != nullptr && entry->fed;
    if (entry == nullptr || twice || message_.positions[chunk] != sequence->position) {
      errors.emplace_back(chunk, WhyUnclaimed(chunk, sequence, twice));
    } else if (!entry->failed) {
      fed[chunk] = entry;
    }
    if (entry != nullptr) entry->fed = true;
  }
  return fed;
}

void PendingMessage::CheckChunk(Entry& entry) {
  const Model& model = SequenceOf(entry).model();
  const Result<Call>*& chunks = groups_[entry.group].chunks;
  if (chunks == nullptr) chunks = &ChunksFor(model);
  if (!*chunks) return Refuse(SequenceOf(entry).id, chunks->error());
  const Status sound = (*chunks)->CheckTokenIds(model, entry.chunk, entry.first, 1, Length(entry));
  if (!sound) Refuse(SequenceOf(entry).id, sound.error());
}

void PendingMessage::CountRows() {
  for (Entry& entry : entries_) {
    if (entry.failed || !(entry.fed || entry.exported || Changes(entry))) continue;
    entry.has_row = true;
    Group& group = groups_[entry.group];
    ++group.rows;
    group.fed |= entry.fed;
    if (entry.exported) reply_bytes_ += SnapshotBytes(group.address->model());
  }
}

Status PendingMessage::PlanRest(std::span<Entry* const> fed,
                                std::span<const ChunkErrors::value_type> errors) {
  RONDO_TRY(CutFrames(fed));
  int64_t first = 0;
  for (size_t chunk = 0; chunk < fed.size(); first += lengths_[chunk++]) {
    if (!errors.empty() && errors.front().first == chunk) {
      Refuse(message_.chunks[chunk], errors.front().second);
      errors = errors.subspan(1);
    }
    Entry* entry = fed[chunk];
    if (entry == nullptr || entry->failed) continue;
    entry->chunk = static_cast<int32_t>(chunk);
    entry->first = first;
    // Only token ids differ from chunk to chunk.
    const Result<Call>* checked = groups_[entry->group].chunks;
    if (checked == nullptr || !*checked || (*checked)->token_ids) CheckChunk(*entry);
  }
  for (const SequenceId id : message_.exports) {
    if (Entry* entry = Find(id)) entry->exported = true;
  }
  for (const SequenceId id : message_.closes) {
    if (Entry* entry = Find(id)) entry->closes = true;
  }
  CountRows();
  if (fed_ != nullptr)
    reply_bytes_ += std::max(fed_->call->ReplyBytes(), audio_ ? audio_->reply_bytes() : 0);
  return CheckReplyBytes(reply_bytes_, context_.limits);
}

Status PendingMessage::Check() const {
  const ModelName own{context_.model, context_.version};
  if (message_.model.empty() || ModelName::Parse(message_.model) == own)
    return message_.Check(context_.limits);
  return Invalid("the message is for model {}, and this stream for {}; open another stream",
                 Quoted(message_.model),
                 Quoted(Format("{}{}{}", own.model, own.version.empty() ? "" : "/", own.version)));
}

Status PendingMessage::Plan(const ImportedVersions& versions) {
  context_.sequences.Prefetch(message_.chunks.size());
  RONDO_TRY(Check());
  entries_.reserve(message_.opens.size() + message_.imports.size() + 2 * message_.forks.size() +
                   message_.resets.size() + message_.chunks.size() + message_.exports.size() +
                   message_.closes.size());
  RONDO_TRY(Open());
  Import(versions);
  Fork();
  Reset();
  ChunkErrors errors;
  const std::vector<Entry*> fed = Claim(errors);
  return PlanRest(fed, errors);
}

Call PendingMessage::MakeCall(const Group& group) {
  const Model& model = group.address->model();
  // Other jobs may need the checked call, and outputs by name do.
  const bool last_use = groups_.size() == 1 && !message_.inputs;
  Call call = !group.fed ? Call::WithoutSteps(model, context_.limits)
              : last_use ? *std::move(ChunksFor(model))
                         : Call(*ChunksFor(model));
  call.lengths.resize(group.rows);
  call.stream_rows.resize(group.rows);
  int64_t* length = call.lengths.data();
  StreamRow* row = call.stream_rows.data();
  for (const Entry& entry : RowsOf(group)) {
    *length++ = Length(entry);
    *row++ = {entry.from,
              entry.extra == kNone ? std::string_view() : extras_[entry.extra].given,
              Changes(entry) ? SequenceOf(entry).slot : StreamRow::kNoSlot,
              entry.exported,
              entry.chunk,
              entry.first};
  }
  call.steps = std::ranges::max(call.lengths);
  call.tokens = std::ranges::fold_left(call.lengths, int64_t{0}, std::plus());
  call.bytes = message_.bytes + reply_bytes_;
  if (frames_) call.bytes += std::ssize(frames_->bytes);
  if (audio_) call.bytes += std::ssize(audio_->frames().bytes) + audio_->reply_bytes();
  if (HasLongAudio()) call.audio = audio_;
  return call;
}

std::vector<Job> PendingMessage::Begin(const ImportedVersions& versions) {
  reply_.accepted = Plan(versions);
  if (!reply_.accepted) {
    for (Entry& entry : entries_) entry.failed = true;
    reply_.errors.clear();
    groups_.clear();
    reply_bytes_ = 0;
  }
  std::vector<Job> jobs;
  for (Group& group : groups_) {
    if (group.rows == 0) continue;
    group.loaded = context_.sequences.Share(group.address);
    jobs.push_back({.call = MakeCall(group), .loaded = group.loaded});
  }
  unrecorded_ = jobs.size();
  reply_bytes_ += std::ssize(reply_.errors) * kItemBytes;
  return jobs;
}

bool PendingMessage::CanBeFollowed() const {
  return message_.StartsWithChunks() && message_.exports.empty() && message_.closes.empty() &&
         groups_.size() == 1 && reply_.errors.empty() && !HasLongAudio() &&
         !groups_[0].address->model().signature.last_step;
}

std::optional<Call> PendingMessage::Follow(const PendingMessage& earlier) {
  const StreamMessage& before = earlier.message_;
  if (!message_.StartsWithChunks() || !std::ranges::equal(message_.chunks, before.chunks) ||
      !Check()) {
    return std::nullopt;
  }
  for (const auto [position, last, length] :
       std::views::zip(message_.positions, before.positions, before.lengths)) {
    if (position != last + length) return std::nullopt;
  }
  // Each sequence stays busy, with its chunk's entry in the same place.
  entries_ = earlier.entries_;
  extras_ = earlier.extras_;
  const auto is_fed = [&](SequenceId id) {
    const Sequence* sequence = context_.sequences.Find(id, began_);
    return sequence != nullptr && static_cast<size_t>(sequence->entry) < entries_.size() &&
           message_.chunks[sequence->entry] == id;
  };
  if (!std::ranges::all_of(message_.exports, is_fed) ||
      !std::ranges::all_of(message_.closes, is_fed)) {
    return std::nullopt;
  }
  const Group& group = groups_.emplace_back(earlier.groups_[0].address, earlier.groups_[0].loaded);
  std::vector<Entry*> fed(entries_.size());
  std::iota(fed.begin(), fed.end(), entries_.data());
  if (!PlanRest(fed, {}) || !reply_.errors.empty() || HasLongAudio()) return std::nullopt;
  unrecorded_ = 1;
  return MakeCall(group);
}

}  // namespace rondo
