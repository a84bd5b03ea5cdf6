// The checks on what callers send to a pipeline.
#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/audio_chunks.h"
#include "server/model/rearrange.h"

namespace rondo {

Status CheckAudio(const Model& model, std::string_view name, const TensorView& audio,
                  int64_t rows) {
  const Shape& shape = audio.shape;
  if (!IsFloat(audio.type) && audio.type != DType::kI16) {
    return Invalid("{} has type {}; pipeline {} needs samples as i16, or as floats from -1 to 1",
                   name, Name(audio.type), Quoted(model.name));
  }
  if (shape.size() == 1 || (shape.size() == 2 && (shape[0] == rows || shape[1] == 1))) return {};
  return Invalid("{} has shape {}; pipeline {} needs one channel, as [samples] or [{}, samples]",
                 name, ShapeText(shape), Quoted(model.name), rows);
}

Result<std::vector<Remainder>> FirstRemainders(const Model& model, const NamedViews& given,
                                               int64_t count) {
  std::vector<Remainder> remainders(count);
  for (const auto& [name, tensor] : given) {
    if (name != Pipeline::kRateInput) {
      return Invalid("pipeline {} has no input {}; beside {}, it takes {} once", Quoted(model.name),
                     Quoted(name), Quoted(Pipeline::kInput), Quoted(Pipeline::kRateInput));
    }
    if (IsFloat(tensor.type) || Elements(tensor.shape) != count) {
      return Invalid("{} is {} {}; pipeline {} needs an integer for each of {} sequences",
                     Quoted(name), Name(tensor.type), ShapeText(tensor.shape), Quoted(model.name),
                     count);
    }
    const std::vector<int64_t> rates = Converted(tensor, DType::kI64).view().ToIntegers();
    for (auto [remainder, rate] : std::views::zip(remainders, rates)) {
      if (rate < Pipeline::kLowestRate || rate > Pipeline::kHighestRate) {
        return Invalid("{} is {}; it needs to be from {} to {}", Quoted(name), rate,
                       Pipeline::kLowestRate, Pipeline::kHighestRate);
      }
      remainder = std::make_shared<const Leftover>(Leftover{.sample_rate = rate});
    }
  }
  return remainders;
}

Result<Call> CheckAudioRequest(const Model& model, NamedViews inputs,
                               std::vector<std::string> wanted, Call::Place place, bool flush,
                               Remainder& remainder, const CallLimits& limits) {
  const auto audio = inputs.extract(Pipeline::kInput);
  RONDO_ASSIGN(const std::vector<Remainder> first, FirstRemainders(model, inputs, 1));
  if (!audio) {
    return Invalid("input {} is missing; pipeline {} needs it", Quoted(Pipeline::kInput),
                   Quoted(model.name));
  }
  RONDO_TRY(CheckAudio(model, Pipeline::kInput, audio.mapped(), 1));
  RONDO_TRY(CheckWantedOutputs(model, wanted));
  if (place != Call::Place::kLaterInSequence) remainder = first[0];
  const int64_t rate = remainder ? remainder->sample_rate : model.pipeline->sample_rate;
  // Tools that send the same inputs with each request repeat it.
  if (first[0] && first[0]->sample_rate != rate) {
    return Invalid("{} is {}, but the sequence began at {}", Quoted(Pipeline::kRateInput),
                   first[0]->sample_rate, rate);
  }
  auto chunks = std::make_shared<AudioChunks>(model.pipeline, audio.mapped().type);
  RONDO_TRY(chunks->Add(audio.mapped().bytes, flush, remainder, limits));
  const int64_t steps = chunks->steps()[0];
  RONDO_ASSIGN(Call call,
               Call::CheckChunks(model, {{Pipeline::kInput, chunks->frames()}}, steps, 1, limits));
  RONDO_TRY(call.SetLengths(std::nullopt, steps, 1));
  if (!wanted.empty()) call.wanted = std::move(wanted);
  call.rows_fail_alone = false;
  call.bytes += std::ssize(audio.mapped().bytes) + chunks->reply_bytes();
  call.audio = std::move(chunks);
  return call;
}

}  // namespace rondo
