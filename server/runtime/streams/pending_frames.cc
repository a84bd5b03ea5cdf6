// The part of PendingMessage for models whose steps are not the chunks' rows: those with a frame,
// and pipelines.
#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "server/runtime/streams/pending_message.h"

namespace rondo {
namespace {

Result<TensorView> AudioOf(const Model& model, const StreamMessage& message) {
  if (const std::optional<TensorView>& x = message.x)
    return CheckAudio(model, "x", *x, message.steps()).transform([&] { return *x; });
  const NamedViews inputs = message.inputs.value_or(NamedViews());
  if (inputs.size() != 1 || !inputs.contains(Pipeline::kInput)) {
    return Invalid("the chunks have {}; pipeline {} takes {} alone",
                   Abridged(inputs | std::views::keys | std::views::transform(Quoted)),
                   Quoted(model.name), Quoted(Pipeline::kInput));
  }
  RONDO_TRY(CheckAudio(model, Pipeline::kInput, inputs.begin()->second, message.steps()));
  return inputs.begin()->second;
}

}  // namespace

void PendingMessage::RefuseOtherFrames(std::span<Entry* const> fed, int64_t frame,
                                       const Result<int64_t>& width) {
  for (const Entry* entry : fed) {
    if (entry == nullptr) continue;
    const Sequence& sequence = SequenceOf(*entry);
    const int64_t own = sequence.model().signature.frame;
    if (!width) {
      if (own > 0) Refuse(sequence.id, width.error());
    } else if ((own > 0 ? own : *width) != frame) {
      Refuse(sequence.id, {Code::kInvalidArgument,
                           "the sequence is on a version of the model whose frame differs from "
                           "another chunk's; send it in a message of its own"});
    }
  }
}

Status PendingMessage::CutFrames(std::span<Entry* const> fed) {
  const auto has_frame = [](const Group& of) { return of.address->model().signature.frame > 0; };
  if (std::ranges::none_of(groups_, has_frame)) return {};
  const auto framed = std::ranges::find_if(fed, [&](const Entry* entry) {
    return entry != nullptr && has_frame(groups_[entry->group]);
  });
  if (framed == fed.end()) return {};
  const Model& model = SequenceOf(**framed).model();
  RefuseOtherPipelines(fed, model);
  if (model.pipeline) return Metered([&] { return CutAudio(fed, model); });
  const Result<int64_t> width = RowWidth(model, message_);
  RefuseOtherFrames(fed, model.signature.frame, width);
  if (!width) return {};
  std::vector<Remainder> remainders(fed.size());
  for (auto [remainder, entry] : std::views::zip(remainders, fed)) {
    if (entry != nullptr) remainder = RemainderOf(*entry);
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
    if (entry != nullptr) ExtraOf(*entry).remainder = std::move(remainder);
  }
  frames_ = std::move(frames.values);
  reply_.frames = std::move(frames.counts);
  lengths_ = reply_.frames;
  return {};
}

void PendingMessage::RefuseOtherPipelines(std::span<Entry* const> fed, const Model& model) {
  for (const Entry* entry : fed) {
    if (entry == nullptr) continue;
    const Pipeline *own = SequenceOf(*entry).model().pipeline.get(), *first = model.pipeline.get();
    if (own == first || (own != nullptr && first != nullptr && own->IsLaidOutAs(*first))) continue;
    Refuse(SequenceOf(*entry).id,
           {Code::kInvalidArgument,
            "the sequence is on a version of the pipeline whose steps or outputs differ from "
            "another chunk's; send it in a message of its own"});
  }
}

std::vector<bool> PendingMessage::FindFlushes() {
  std::vector<bool> flushes(entries_.size());
  // One that is exported goes on elsewhere, and its tail with it.
  for (const auto& [ids, flush] : {std::pair(message_.closes, true), {message_.exports, false}}) {
    for (const SequenceId id : ids) {
      const Sequence* sequence = context_.sequences.Find(id, began_);
      if (sequence != nullptr && static_cast<size_t>(sequence->entry) < flushes.size())
        flushes[sequence->entry] = flush;
    }
  }
  return flushes;
}

Status PendingMessage::CutAudio(std::span<Entry* const> fed, const Model& model) {
  const Result<TensorView> audio = AudioOf(model, message_);
  if (!audio) {
    for (const Entry* entry : fed) {
      if (entry != nullptr) Refuse(SequenceOf(*entry).id, audio.error());
    }
    return {};
  }
  audio_ = std::make_shared<AudioChunks>(model.pipeline, audio->type);
  const std::vector<bool> flushes = FindFlushes();
  const size_t row_bytes = audio->bytes.size() / std::max<int64_t>(message_.steps(), 1);
  std::string_view rest = audio->bytes;
  for (const auto [entry, length] : std::views::zip(fed, message_.lengths)) {
    const std::string_view samples = rest.substr(0, length * row_bytes);
    rest.remove_prefix(samples.size());
    if (entry == nullptr || entry->failed) {
      audio_->Skip();
    } else {
      RONDO_TRY(audio_->Add(samples, flushes[entry - entries_.data()], ExtraOf(*entry).remainder,
                            context_.limits));
    }
  }
  lengths_ = audio_->steps();
  return {};
}

void PendingMessage::FinishAudio() {
  AudioChunks::Results results = audio_->Finish(
      reply_.outputs, [&](size_t chunk) { return failed_.contains(message_.chunks[chunk]); });
  reply_.outputs.clear();
  if (message_.x && results.outputs.size() == 1) {
    reply_.y = std::move(results.outputs.begin()->second);
    reply_.frames = std::move(results.rows.begin()->second);
  } else {
    reply_.outputs = std::move(results.outputs);
    reply_.rows = std::move(results.rows);
  }
}

}  // namespace rondo
