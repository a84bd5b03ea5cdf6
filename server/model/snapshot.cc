#include "server/model/snapshot.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/model/audio_progress.h"

namespace rondo {
namespace {

// A config's file has 1 MiB at most, and two of its characters can become a double.
constexpr size_t kMaxConfigBytes = 4 << 20;

// Far enough from the end that no change of rate overflows it.
constexpr int64_t kMostSamples = int64_t{1} << 56;

Status CheckRemainder(const Snapshot& snapshot, const Model& model) {
  const int64_t values = snapshot.remainder ? snapshot.remainder->shape[0] : 0;
  const int64_t rate = snapshot.sample_rate, samples = snapshot.samples;
  if (model.pipeline || snapshot.format == Snapshot::kFormatOfPipeline) {
    if (model.pipeline && rate >= Pipeline::kLowestRate && rate <= Pipeline::kHighestRate &&
        samples >= 0 && samples <= kMostSamples &&
        values == AudioProgress(*model.pipeline, rate, samples).KeptValues()) {
      return {};
    }
    return Invalid(
        "the snapshot has {} samples at a rate of {}, and a remainder of {}; model {} wrote no "
        "such snapshot",
        samples, rate, values, Quoted(model.name));
  }
  if (values == 0 || values < model.signature.frame) return {};
  return Fail(Code::kFailedPrecondition,
              "the snapshot has {} values of an incomplete frame; model {} needs a larger "
              R"("frame" than that in its config)",
              values, Quoted(model.name));
}

}  // namespace

Snapshot Snapshot::Of(const Model& model, int64_t position, std::string_view state,
                      const Remainder& remainder) {
  Snapshot snapshot{kFormat, model.name, model.version, model.identity.hash, position};
  snapshot.config = model.config;
  snapshot.frame = model.signature.frame;
  for (const Port& port : model.identity.snapshot) {
    snapshot.state.push_back({port.type, port.shape, state.substr(0, BytesOf(port))});
    state.remove_prefix(BytesOf(port));
  }
  if (remainder && !remainder->values.empty()) {
    snapshot.format = kFormatWithRemainder;
    snapshot.remainder = {DType::kF32, {std::ssize(remainder->values)}, remainder->bytes()};
  }
  if (!model.pipeline) return snapshot;
  snapshot.format = kFormatOfPipeline;
  snapshot.sample_rate = remainder ? remainder->sample_rate : model.pipeline->sample_rate;
  snapshot.samples = remainder ? remainder->samples : 0;
  return snapshot;
}

Status Snapshot::Check() const {
  const bool of_pipeline = sample_rate != 0 || samples != 0;
  if (format != (of_pipeline ? kFormatOfPipeline : remainder ? kFormatWithRemainder : kFormat)) {
    return Invalid(
        "the snapshot has format {} and {} remainder; this server reads format {} without one, "
        "format {} with one, and format {} with a sample rate",
        format, remainder ? "a" : "no", kFormat, kFormatWithRemainder, kFormatOfPipeline);
  }
  if (remainder && (remainder->type != DType::kF32 || remainder->shape.size() != 1 ||
                    remainder->bytes.empty())) {
    return Invalid("the snapshot's remainder is {} {}; it needs to be f32 [values], one at least",
                   Name(remainder->type), ShapeText(remainder->shape));
  }
  // Far enough from the end that no chunk overflows it.
  if (position < 0 || position > int64_t{1} << 62) {
    return Invalid("the snapshot's position is {}; it needs to be from 0 to 2^62", position);
  }
  if (config && config->size() > kMaxConfigBytes) {
    return Invalid("the snapshot's config has {} bytes; the limit is {}", config->size(),
                   kMaxConfigBytes);
  }
  return {};
}

bool Snapshot::IsOf(const Model& candidate) const {
  // A caller that takes a snapshot to a model of another name has chosen that one's frame.
  const bool keeps_frame = config && model == candidate.name;
  return model_hash == candidate.identity.hash &&
         (!keeps_frame || frame == candidate.signature.frame) &&
         (!candidate.has_callers_config || config == candidate.config);
}

Remainder Snapshot::CopyRemainder() const {
  if (format == kFormat) return nullptr;
  return std::make_shared<const Leftover>(remainder ? remainder->ToFloats() : std::vector<float>(),
                                          sample_rate, samples);
}

Result<std::string> Snapshot::StateFor(const Model& model) const {
  const std::vector<Port>& layout = model.identity.snapshot;
  const auto fits = [](const TensorView& tensor, const Port& port) {
    return tensor.type == port.type && tensor.shape == port.shape;
  };
  if (!std::ranges::equal(state, layout, fits)) {
    const auto describe = std::views::transform([](const auto& tensor) {
      return Format("{} {}", Name(tensor.type), ShapeText(tensor.shape));
    });
    return Invalid("the snapshot's state is {}; model {} needs {}", Abridged(state | describe),
                   Quoted(model.name), Abridged(layout | describe));
  }
  RONDO_TRY(CheckRemainder(*this, model));
  std::string bytes;
  bytes.reserve(model.state_bytes());
  for (const TensorView& tensor : state) bytes += tensor.bytes;
  return bytes;
}

}  // namespace rondo
