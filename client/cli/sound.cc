#include "client/cli/sound.h"

#include <algorithm>
#include <cstdio>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {
namespace {

constexpr int64_t kMostChannels = 1024;  // As in libsndfile.

Result<int64_t> RateOf(const NamedTensors& tensors, const v1::ModelInfo& pipeline) {
  const std::optional<TensorView> rate = Find(tensors, "sample_rate");
  if (!rate) return pipeline.pipeline().sample_rate();
  if (!IsIndex(rate->type) || Elements(rate->shape) != 1 || rate->IntegerAt(0) < 1)
    return Invalid("sample_rate needs to be one integer, in hertz");
  return rate->IntegerAt(0);
}

std::vector<float> SamplesOf(const TensorView& audio) {
  std::vector<float> samples = FloatsOf(audio);
  if (IsFloat(audio.type)) return samples;
  for (float& sample : samples) sample /= 32768;
  return samples;
}

}  // namespace

Result<Sound> Sound::Open(const std::filesystem::path& path) {
  RONDO_ASSIGN(AudioReader file, AudioReader::Open(path));
  const AudioFormat format = file.format();
  if (file.IsShorterThanStated()) {
    const std::string note = Format("rondo: {} is not as its header says, and may be cut short\n",
                                    JsonString(path.native()));
    std::fputs(note.c_str(), stderr);
  }
  return Sound{format,
               [file = std::move(file)](int64_t count) mutable { return file.Read(count); }};
}

Sound Sound::Of(std::vector<float> samples, AudioFormat format) {
  format.length = std::ssize(samples) / format.channels;
  return {format,
          [samples = std::move(samples), channels = format.channels,
           next = int64_t{0}](int64_t count) mutable -> Result<std::vector<float>> {
            const int64_t first =
                std::exchange(next, std::min(next + count * channels, std::ssize(samples)));
            return std::vector(samples.begin() + first, samples.begin() + next);
          }};
}

Result<Sound> Sound::Of(NamedTensors tensors, const v1::ModelInfo& pipeline, const FileCall& call) {
  NameOnlyInput(pipeline, tensors);
  RONDO_ASSIGN(const int64_t rate, RateOf(tensors, pipeline));
  const std::optional<TensorView> audio = Find(tensors, "audio");
  if (!audio || tensors.size() > 1 + tensors.count("sample_rate")) {
    return Invalid("{} has {}; a pipeline takes audio, and perhaps a sample_rate",
                   JsonString(call.input.native()),
                   Abridged(tensors | std::views::keys | std::views::transform(Quoted)));
  }
  const Shape& shape = audio->shape;
  const int64_t channels = shape.size() == 2 ? shape[call.batch_first ? 0 : 1] : 1;
  if (shape.empty() || shape.size() > 2 || channels < 1 || channels > kMostChannels ||
      (channels > 2 && channels * channels > Elements(shape)) ||
      (!IsFloat(audio->type) && audio->type != DType::kI16)) {
    return Invalid(
        "the audio is {} {}; it needs floats or i16 as [samples], [samples, channels], or with "
        "--batch-first [channels, samples], of {} channels at most",
        Name(audio->type), ShapeText(shape), kMostChannels);
  }
  std::vector<float> samples = SamplesOf(*audio);
  if (call.batch_first) samples = SwapAxes(samples, channels, shape.back());
  return Of(std::move(samples),
            {.rate = rate,
             .channels = channels,
             .encoding = IsFloat(audio->type) ? AudioFormat::kFloat : AudioFormat::kInt16});
}

Result<std::vector<float>> Sound::ReadAll() {
  std::vector<float> all;
  while (true) {
    RONDO_ASSIGN(const std::vector<float> block, read(1 << 14));
    if (block.empty()) return all;
    all.insert(all.end(), block.begin(), block.end());
  }
}

std::vector<float> SwapAxes(const std::vector<float>& from, int64_t outer, int64_t inner) {
  if (outer <= 1 || inner <= 1) return from;
  const int64_t values = std::ssize(from) / (outer * inner);
  std::vector<float> to(from.size());
  for (int64_t row = 0; row < outer; ++row) {
    for (int64_t column = 0; column < inner; ++column) {
      std::copy_n(from.begin() + (row * inner + column) * values, values,
                  to.begin() + (column * outer + row) * values);
    }
  }
  return to;
}

Status CheckRate(const FileCall& call, const v1::ModelInfo& model, const AudioFormat& format) {
  if (format.rate == 0 || format.rate == model.sample_rate()) return {};
  if (model.sample_rate() > 0) {
    return Invalid(
        "model {} was trained for {} Hz, and {} has {} Hz; put the model in a pipeline, which "
        "resamples",
        Quoted(call.model), model.sample_rate(), JsonString(call.input.native()), format.rate);
  }
  const std::string note = Format(
      "rondo: model {} does not say what audio it takes, so it gets the file's samples as they "
      "are: "
      "at {} Hz{}. For another rate, put it in a pipeline, which resamples\n",
      Quoted(call.model), format.rate,
      format.channels > 1 ? Format(", and each of the {} channels alone", format.channels) : "");
  std::fputs(note.c_str(), stderr);
  return {};
}

}  // namespace rondo::cli
