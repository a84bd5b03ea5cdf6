// Runs a model on a recording: as live sequences in bounded memory, or whole.
#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <ranges>
#include <thread>
#include <utility>

#include "base/text.h"
#include "client/cli/output_files.h"
#include "client/cli/playback.h"
#include "client/cli/progress.h"
#include "client/cli/sound.h"
#include "client/cli/sound_outputs.h"

namespace rondo::cli {
namespace {

constexpr int64_t kUsualSamples = 1 << 14;  // In a message, of all channels.
constexpr int64_t kMostSteps = 1024;        // Of a usual message.
constexpr size_t kMostUnanswered = 8;

std::vector<v1::PipelineOutput> OutputsOf(const v1::ModelInfo& pipeline,
                                          const AudioFormat& format) {
  std::vector outputs(pipeline.pipeline().outputs().begin(), pipeline.pipeline().outputs().end());
  for (v1::PipelineOutput& output : outputs) {
    if (!output.audio()) continue;
    output.set_start_seconds(0);
    output.set_row_seconds(1 / static_cast<double>(format.rate));
  }
  return outputs;
}

// How a recording is cut for a model.
struct Cutting {
  int64_t step = 0;          // The samples in one call of a plain model. Zero for a pipeline.
  int64_t chunk = 0;         // Those of a channel in a message, in whole steps.
  bool is_waveform = false;  // Whether a plain model's y is taken as audio.
};

// One value, or one axis of them.
bool MayBeSamples(const v1::ModelInfo& model) {
  if (model.vocabulary_size() > 0) return false;
  if (model.engine() != "graph") return model.input_size() == 1;
  if (model.inputs().empty()) return false;
  const v1::TensorInfo& input = model.inputs(0);
  return input.type().contains('f') &&
         std::ranges::count_if(input.shape(), [](int64_t size) { return size > 1; }) <= 1;
}

Result<Cutting> CuttingFor(const v1::ModelInfo& model, const FileCall& call,
                           const Playback& playback, const AudioFormat& format) {
  const double samples = playback.interval.count() * static_cast<double>(format.rate);
  const int64_t paced = samples > 0 ? std::max<int64_t>(std::llround(samples), 1) : 0;
  const int64_t asked = playback.chunk.value_or(paced), usual = kUsualSamples / format.channels;
  if (model.has_pipeline()) return Cutting{.chunk = asked > 0 ? asked : usual};
  if (!MayBeSamples(model)) {
    return Invalid(
        "model {} takes no samples of audio, as `rondo models` shows; put it in a pipeline, after "
        "the stages that make its input",
        Quoted(call.model));
  }
  const int64_t step = model.frame() > 0        ? model.frame()
                       : model.input_size() > 0 ? model.input_size()
                                                : playback.chunk.value_or(0);
  if (step == 0) {
    return Invalid(
        "model {} leaves open how many samples a call takes; give `rondo stream` that as --chunk",
        Quoted(call.model));
  }
  const int64_t steps =
      asked > 0 ? (asked + step - 1) / step : std::clamp<int64_t>(usual / step, 1, kMostSteps);
  const bool wants_audio = std::ranges::any_of(call.outputs, [](const OutputFile& file) {
    return FormatOfOutput(file.path) == FileFormat::kAudio;
  });
  const bool may_give_audio = model.output_size() == step || model.output_size() == 0;
  return Cutting{step, steps * step, wants_audio && may_give_audio};
}

// A chunk that follows from the interval is rounded up to whole steps, and the interval with it.
load::Seconds IntervalOf(const Playback& playback, const Cutting& cutting,
                         const AudioFormat& format) {
  if (playback.chunk || playback.interval.count() == 0 || format.rate == 0)
    return playback.interval;
  return load::Seconds(static_cast<double>(cutting.chunk) / static_cast<double>(format.rate));
}

v1::PipelineOutput OutputOf(const Cutting& cutting, const AudioFormat& format) {
  v1::PipelineOutput y;
  y.set_name("y");
  y.set_audio(cutting.is_waveform);
  const auto samples = static_cast<double>(cutting.is_waveform ? 1 : cutting.step);
  if (format.rate > 0) y.set_row_seconds(samples / static_cast<double>(format.rate));
  return y;
}

// Each channel is a sequence, whose id is its number.
class Player {
 public:
  Player(Sound& sound, const Cutting& cutting, int64_t delay, rondo::Stream stream,
         std::string only_output, SoundOutputs& outputs)
      : sound_(sound),
        channels_(sound.format.channels),
        cutting_(cutting),
        delay_(delay),
        only_output_(std::move(only_output)),
        outputs_(outputs),
        rate_(static_cast<double>(std::max<int64_t>(sound.format.rate, 1))),
        progress_(sound.format.length.transform(
                      [&](int64_t n) { return static_cast<double>(n) / rate_; }),
                  sound.format.rate > 0 ? "s" : "samples"),
        stream_(std::move(stream)) {}
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;
  ~Player() {
    if (!unanswered_.empty()) stream_.Cancel();
  }

  // Returns how it went.
  Result<std::string> Play(load::Seconds interval) {
    auto due = std::chrono::steady_clock::now();
    progress_.Show(0);
    for (bool first = true, last = false; !last; first = false) {
      RONDO_ASSIGN(const std::vector<float> samples, NextChunk());
      last = std::ssize(samples) < cutting_.chunk * channels_;
      std::this_thread::sleep_until(due);
      due += std::chrono::round<std::chrono::nanoseconds>(interval);
      Send(samples, first, last);
      while (!unanswered_.empty() && (last || unanswered_.size() >= kMostUnanswered || HasReply()))
        RONDO_TRY(TakeReply());
    }
    std::string how = Format("{} sequences, {} resumptions", channels_, stream_.resumptions());
    if (read_ > sent_)
      how += Format("; the last {} samples complete no frame and have no output", read_ - sent_);
    return how;
  }

 private:
  struct Unanswered {
    std::future<Result<StreamReply>> reply;
    int64_t first = 0, end = 0;  // Its samples.
  };

  // Only the last is short. A waveform goes on with zeros until all of it has come out.
  Result<std::vector<float>> NextChunk() {
    RONDO_ASSIGN(std::vector<float> samples, sound_.read(cutting_.chunk));
    int64_t count = std::ssize(samples) / channels_;
    read_ += count;
    if (cutting_.is_waveform)
      count = std::clamp<int64_t>(read_ + delay_ - sent_ + cutting_.step - 1, 0, cutting_.chunk);
    if (cutting_.step > 0) count -= count % cutting_.step;
    samples.resize(count * channels_);
    return samples;
  }

  void Send(const std::vector<float>& samples, bool first, bool last) {
    const int64_t count = std::ssize(samples) / channels_;
    const bool pipeline = cutting_.step == 0;
    const int64_t rows = pipeline ? 1 : count / cutting_.step;
    const Tensor x = Tensor::FromFloats({channels_ * rows, pipeline ? count : cutting_.step},
                                        SwapAxes(samples, count, channels_));
    StreamRequest request{.x = x.view()};
    for (SequenceId id = 0; std::cmp_less(id, channels_); ++id) {
      if (first) request.opens.push_back(id);
      if (first && pipeline) request.sample_rates.push_back(sound_.format.rate);
      request.chunks.push_back({id, rows});
      if (last) request.closes.push_back(id);
    }
    std::promise<Result<StreamReply>> promise;
    unanswered_.push_back({promise.get_future(), sent_, sent_ + count});
    sent_ += count;
    stream_.Send(request, [promise = std::move(promise)](Result<StreamReply> reply) mutable {
      promise.set_value(std::move(reply));
    });
  }

  bool HasReply() const {
    return unanswered_.front().reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  Status TakeReply() {
    Unanswered oldest = std::move(unanswered_.front());
    unanswered_.pop_front();
    RONDO_ASSIGN(StreamReply reply, oldest.reply.get());
    if (!reply.errors.empty()) return std::unexpected(reply.errors.begin()->second);
    if (reply.y && cutting_.is_waveform) {
      RONDO_ASSIGN(reply.y, Aligned(*reply.y, oldest.first, oldest.end));
    }
    if (reply.y) RONDO_TRY(outputs_.Append(only_output_, reply.y->view()));
    for (const auto& [name, rows] : reply.outputs) RONDO_TRY(outputs_.Append(name, rows.view()));
    progress_.Show(static_cast<double>(oldest.end) / rate_);
    return {};
  }

  // Of a waveform's samples from `first` to `end`, those that the input has too.
  Result<Tensor> Aligned(const Tensor& y, int64_t first, int64_t end) const {
    if (!IsFloat(y.type) || Elements(y.shape) != (end - first) * channels_) {
      return Invalid(
          "the model gives {} for {} samples, which is not audio; end the name in .csv or .npz",
          ShapeText(y.shape), (end - first) * channels_);
    }
    const int64_t from = std::clamp(delay_, first, end),
                  to = std::clamp(read_ + delay_, first, end);
    Tensor kept{y.type, {(to - from) * channels_}};
    for (int64_t channel = 0; channel < channels_; ++channel) {
      kept.bytes.append(y.bytes, (channel * (end - first) + from - first) * SizeOf(y.type),
                        (to - from) * SizeOf(y.type));
    }
    return kept;
  }

  Sound& sound_;
  const int64_t channels_;
  const Cutting cutting_;
  const int64_t delay_;
  const std::string only_output_;  // The name of a reply's y.
  SoundOutputs& outputs_;
  const double rate_;
  Progress progress_;
  int64_t read_ = 0, sent_ = 0;  // Samples of each channel.
  std::deque<Unanswered> unanswered_;
  rondo::Stream stream_;
};

}  // namespace

Status StreamSound(const Client& client, const FileCall& call, const Playback& playback,
                   const v1::ModelInfo& model, Sound& sound) {
  RONDO_ASSIGN(const Cutting cutting, CuttingFor(model, call, playback, sound.format));
  if (call.delay && !cutting.is_waveform)
    return Invalid("--delay is for an audio file from a model that is no pipeline");
  const std::vector<v1::PipelineOutput> all = model.has_pipeline()
                                                  ? OutputsOf(model, sound.format)
                                                  : std::vector{OutputOf(cutting, sound.format)};
  RONDO_ASSIGN(SoundOutputs outputs, SoundOutputs::Create(call, all, sound.format));
  if (!model.has_pipeline()) RONDO_TRY(CheckRate(call, model, sound.format));
  RONDO_ASSIGN(std::string how,
               Player(sound, cutting, call.delay.value_or(0),
                      client.OpenStream(call.model, playback.stream), all.at(0).name(), outputs)
                   .Play(IntervalOf(playback, cutting, sound.format)));
  if (cutting.is_waveform && !call.delay)
    how += "; any delay of the model's own is still in it, unless --delay states it";
  return outputs.Commit(how);
}

Status ForwardSound(const Client& client, const FileCall& call, const v1::ModelInfo& model,
                    Sound& sound) {
  if (!model.has_pipeline() || call.delay) return StreamSound(client, call, {}, model, sound);
  const AudioFormat& format = sound.format;
  RONDO_ASSIGN(SoundOutputs outputs, SoundOutputs::Create(call, OutputsOf(model, format), format));
  RONDO_ASSIGN(std::vector<float> samples, sound.ReadAll());
  const int64_t length = std::ssize(samples) / format.channels;
  samples = SwapAxes(samples, length, format.channels);
  NamedTensors inputs{{"sample_rate", Tensor::FromIntegers({}, {&format.rate, 1})}}, joined;
  for (int64_t channel = 0; channel < format.channels; ++channel) {
    inputs["audio"] =
        Tensor::FromFloats({length}, std::span(samples).subspan(channel * length, length));
    const Result<NamedTensors> own = client.Infer(call.model, inputs);
    if (!own && own.error().code == Code::kResourceExhausted) {
      return Fail(Code::kResourceExhausted, "{}; `rondo stream` takes a recording of any length",
                  own.error().message);
    }
    RONDO_TRY(own);
    for (const auto& [name, rows] : *own) {
      const auto [all, first] = joined.try_emplace(name, rows);
      if (first) continue;
      if (rows.shape.empty()) return ShapesChanged();
      all->second.shape[0] += rows.shape[0];
      all->second.bytes += rows.bytes;
    }
  }
  for (const auto& [name, rows] : joined) RONDO_TRY(outputs.Append(name, rows.view()));
  return outputs.Commit("as a whole recording");
}

}  // namespace rondo::cli
