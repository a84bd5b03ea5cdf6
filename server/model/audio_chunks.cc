#include "server/model/audio_chunks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

constexpr int64_t kValueBytes = SizeOf(DType::kF32);
constexpr float kFullScale = 32768;
constexpr int64_t kLongSamples = 1 << 17;  // They take some milliseconds to resample.

void AppendSamples(std::string_view bytes, DType type, std::vector<float>& to) {
  const int64_t count = std::ssize(bytes) / SizeOf(type);
  if (count == 0) return;
  to.resize(to.size() + count);
  float* const values = &to[to.size() - count];
  if (type != DType::kI16) return Convert(bytes.data(), type, values, DType::kF32, count);
  for (int64_t at = 0; at < count; ++at) {
    int16_t sample = 0;
    std::memcpy(&sample, bytes.data() + at * sizeof(sample), sizeof(sample));
    values[at] = static_cast<float>(sample) / kFullScale;
  }
}

// Integers are clipped, and a NaN is silence there.
void AppendSamples(std::span<const float> values, DType type, std::string& to) {
  constexpr float kRounder = 0x1.8p23;  // A sum with it has no bits for a fraction.
  if (values.empty()) return;
  to.resize(to.size() + values.size() * SizeOf(type));
  char* const bytes = &to[to.size() - values.size() * SizeOf(type)];
  if (type != DType::kI16)
    return Convert(values.data(), DType::kF32, bytes, type, std::ssize(values));
  for (size_t at = 0; at < values.size(); ++at) {
    const float scaled = std::isnan(values[at]) ? 0 : values[at] * kFullScale;
    const float clipped = std::min(std::max(scaled, -kFullScale), kFullScale - 1);
    const auto sample = static_cast<int16_t>(clipped + kRounder - kRounder);
    std::memcpy(bytes + at * sizeof(sample), &sample, sizeof(sample));
  }
}

// Where an output's samples begin among a remainder's values.
int64_t KeptBefore(const Pipeline& pipeline, const AudioProgress& progress,
                   const Pipeline::Output& output) {
  int64_t place = progress.KeptInputs();
  for (const Pipeline::Output* other = pipeline.outputs.data(); other != &output; ++other)
    place += progress.Kept(*other);
  return place;
}

}  // namespace

Status AudioChunks::Add(std::string_view samples, bool flush, Remainder& remainder,
                        const CallLimits& limits) {
  const Pipeline& pipeline = *pipeline_;
  const int64_t rate = remainder ? remainder->sample_rate : pipeline.sample_rate;
  const int64_t had = remainder ? remainder->samples : 0;
  const int64_t has = had + std::ssize(samples) / SizeOf(type_);
  Chunk chunk{{pipeline, rate, had}, {pipeline, rate, has, flush},        remainder, nullptr,
              steps_.size(),         std::ssize(frames_) / pipeline.frame};
  const AudioProgress &before = chunk.before, &after = chunk.after;
  const int64_t steps = after.steps() - before.steps(), values = steps * pipeline.frame;
  if (steps > limits.steps) {
    return Fail(Code::kResourceExhausted, "a chunk has {} steps; the limit is {} (--max-steps)",
                steps, limits.steps);
  }
  // Twice, since 16-bit samples grow.
  if ((std::ssize(frames_) + values) * kValueBytes / 2 > limits.message_bytes) {
    return Fail(Code::kResourceExhausted,
                "at the pipeline's rate, the audio would have more than twice {} bytes "
                "(--max-message-bytes); send it in shorter chunks",
                limits.message_bytes);
  }
  for (const Pipeline::Output& output : pipeline.outputs) {
    reply_bytes_ += (after.Given(output) - before.Given(output)) * output.width *
                    (output.audio ? SizeOf(type_) : kValueBytes);
  }
  RONDO_TRY(CheckReplyBytes(reply_bytes_, limits));

  joined_.clear();
  if (remainder)
    joined_.assign(remainder->values.begin(), remainder->values.begin() + before.KeptInputs());
  AppendSamples(samples, type_, joined_);
  frames_.resize(frames_.size() + values);
  if (!flush) {
    chunk.later = std::make_shared<Leftover>(std::vector<float>(after.KeptValues()), rate, has);
    std::ranges::copy(std::span(joined_).last(after.KeptInputs()), chunk.later->values.begin());
  }
  if (rate != pipeline.sample_rate && has - had > kLongSamples) {
    chunk.long_input = std::exchange(joined_, {});
    has_long_chunk_ = true;
  } else {
    before.inward().Run(joined_, before.FirstKeptInput(), std::span(frames_).last(values),
                        before.steps() * pipeline.frame);
  }
  remainder = chunk.later;
  chunks_.push_back(std::move(chunk));
  steps_.push_back(steps);
  return {};
}

void AudioChunks::Skip() { steps_.push_back(0); }

bool AudioChunks::ResampleLong(const std::function<bool()>& abandoned) {
  const std::scoped_lock lock(resampling_);
  const int64_t frame = pipeline_->frame;
  for (Chunk& chunk : chunks_) {
    if (chunk.long_input.empty()) continue;
    const AudioProgress& before = chunk.before;
    const auto own =
        std::span(frames_).subspan(chunk.first_step * frame, steps_[chunk.index] * frame);
    for (int64_t done = 0; done < std::ssize(own); done += kLongSamples) {
      if (abandoned()) return false;
      before.inward().Run(chunk.long_input, before.FirstKeptInput(),
                          own.subspan(done, std::min(kLongSamples, std::ssize(own) - done)),
                          before.steps() * frame + done);
    }
    chunk.long_input = std::vector<float>();
  }
  return true;
}

TensorView AudioChunks::frames() const {
  return {DType::kF32,
          {std::ssize(frames_) / pipeline_->frame, pipeline_->frame},
          {reinterpret_cast<const char*>(frames_.data()), frames_.size() * kValueBytes}};
}

void AudioChunks::FinishAudio(const Chunk& chunk, const Pipeline::Output& output, const char* made,
                              std::string& to) {
  const AudioProgress &before = chunk.before, &after = chunk.after;
  joined_.clear();
  if (const int64_t kept = before.Kept(output); kept > 0) {
    const auto first = chunk.earlier->values.begin() + KeptBefore(*pipeline_, before, output);
    joined_.assign(first, first + kept);
  }
  // The new samples end the steps' outputs. What comes before them is the lag.
  const int64_t fresh = (after.Made(output) - before.Made(output)) * kValueBytes;
  const char* const end = made + steps_[chunk.index] * pipeline_->frame * kValueBytes;
  AppendSamples({end - fresh, end}, DType::kF32, joined_);
  resampled_.resize(after.Given(output) - before.Given(output));
  before.outward().Run(joined_, before.FirstKept(output), resampled_, before.Given(output));
  AppendSamples(resampled_, type_, to);
  if (!chunk.later) return;
  std::ranges::copy(std::span(joined_).last(after.Kept(output)),
                    chunk.later->values.begin() + KeptBefore(*pipeline_, after, output));
}

AudioChunks::Results AudioChunks::Finish(const NamedTensors& outputs,
                                         const std::function<bool(size_t chunk)>& failed) {
  Results results;
  for (const Pipeline::Output& output : pipeline_->outputs) {
    const char* const all = outputs.at(output.name).bytes.data();
    const int64_t row_bytes = output.width * kValueBytes;
    const int64_t step_bytes = pipeline_->RowsInStep(output) * row_bytes;
    std::vector<int64_t>& rows = results.rows[output.name] = std::vector<int64_t>(steps_.size());
    Tensor& tensor = results.outputs[output.name];
    tensor = output.audio ? Tensor{type_, {0}} : Tensor{DType::kF32, {0, output.width}};
    for (const Chunk& chunk : chunks_) {
      if (failed(chunk.index)) continue;
      tensor.shape[0] += rows[chunk.index] = chunk.after.Given(output) - chunk.before.Given(output);
    }
    tensor.bytes.reserve(Elements(tensor.shape) * SizeOf(tensor.type));
    for (const Chunk& chunk : chunks_) {
      if (failed(chunk.index)) continue;
      const char* const made = all + chunk.first_step * step_bytes;
      if (output.audio) {
        FinishAudio(chunk, output, made, tensor.bytes);
      } else {
        tensor.bytes.append(made, rows[chunk.index] * row_bytes);
      }
    }
  }
  return results;
}

}  // namespace rondo
