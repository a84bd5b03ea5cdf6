// The trial `voice`: a denoiser and a detector of speech in one pipeline, beside ONNX Runtime.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "bench/serve/trials.h"
#include "files/audio.h"
#include "files/file.h"
#include "files/numpy.h"

namespace rondo::bench {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kRate = 16'000, kFrame = 320;
// Frames of 320 samples fall on the models' 512 in so many ways.
constexpr int64_t kPhases = 8;
constexpr int64_t kCheckedSequences = 32, kCheckedSamples = 64 * kFrame;
// Without a GPU, a search begins so many times lower.
constexpr int64_t kFewerOnCpu = 100;

constexpr std::string_view kConfig = R"({
  "sampleRate": 16000,
  "pipeline": [{"stft": {"size": 512, "hop": 256, "window": "sqrt_hann"}}, {"model": "gtcrn"},
               {"istft": {}, "name": "clean"}, {"model": "silero", "name": "speech"}],
  "outputs": ["clean", "speech"]
})";

Status WriteModels(const fs::path& from, const fs::path& to) {
  fs::create_directory(to);
  for (const auto& [given, served] :
       {std::pair("gtcrn.onnx", "gtcrn.onnx"), {"silero_v6.onnx", "silero.onnx"}}) {
    const Result<std::string> file = ReadFile(from / given);
    if (!file) return Invalid("{}; name its folder with --corpus", file.error().message);
    RONDO_TRY(WriteFile(to / served, *file));
  }
  return WriteFile(to / "voice.json", kConfig);
}

// Up to a minute of it, with white noise 10 dB below.
Result<Tensor> NoisySpeech(const fs::path& path) {
  Result<AudioReader> file = AudioReader::Open(path);
  if (!file) return Invalid("{}; name a recording with --speech", file.error().message);
  RONDO_ASSIGN(const std::vector<float> speech, file->Read(60 * kRate));
  const int64_t length = std::ssize(speech);
  if (file->format().rate != kRate || file->format().channels != 1 || length < 2 * kRate)
    return Invalid("--speech needs two seconds at least, of one channel at 16 kHz");
  const double energy = std::inner_product(speech.begin(), speech.end(), speech.begin(), 0.0);
  const double level = std::sqrt(energy / static_cast<double>(length) / 10);
  std::mt19937 random(length);
  std::normal_distribution noise;
  std::vector<int16_t> samples(length);
  std::ranges::transform(speech, samples.begin(), [&](float sample) {
    return static_cast<int16_t>(
        std::clamp((sample + level * noise(random)) * 32768, -32768.0, 32767.0));
  });
  return Tensor{
      DType::kI16, {length}, {reinterpret_cast<const char*>(samples.data()), 2 * samples.size()}};
}

// Pieces of the sound and the server's outputs, with a row for each, fed as the load feeds them.
Result<NamedTensors> RunChecked(const Client& client, const Tensor& sound) {
  const int64_t gap = (sound.shape[0] - kCheckedSamples) / kCheckedSequences;
  Stream stream = client.OpenStream("voice");
  std::vector<NamedTensors> own(kCheckedSequences);
  for (int64_t turn = 0; turn <= kCheckedSamples / kFrame + kPhases; ++turn) {
    StreamRequest request;
    Tensor x{DType::kI16, {0, kFrame}};
    for (int64_t id = 0; id < kCheckedSequences; ++id) {
      const int64_t first = (turn - id % kPhases) * kFrame;
      if (first < 0 || first >= kCheckedSamples) continue;
      if (first == 0) request.opens.push_back(id);
      if (first + kFrame == kCheckedSamples) request.closes.push_back(id);
      request.chunks.push_back({static_cast<SequenceId>(id), 1});
      const std::string frame = sound.bytes.substr(2 * (id * gap + first), 2 * kFrame);
      x.bytes += frame;
      ++x.shape[0];
      own[id].try_emplace("audio", DType::kI16).first->second.bytes += frame;
    }
    if (request.chunks.empty()) continue;
    request.x = x.view();
    RONDO_ASSIGN(const StreamReply reply, stream.Send(request));
    if (!reply.errors.empty()) return std::unexpected(reply.errors.begin()->second);
    for (const auto& [name, counts] : reply.rows) {
      const Tensor& rows = reply.outputs.at(name);  // Each has one value.
      int64_t first = 0;
      for (const auto [chunk, count] : std::views::zip(request.chunks, counts)) {
        own[chunk.id].try_emplace(name, rows.type).first->second.bytes +=
            rows.bytes.substr(first * SizeOf(rows.type), count * SizeOf(rows.type));
        first += count;
      }
    }
  }
  NamedTensors all;
  for (const NamedTensors& sequence : own) {
    for (const auto& [name, row] : sequence) {
      const Shape shape = {kCheckedSequences, std::ssize(row.bytes) / SizeOf(row.type)};
      all.try_emplace(name, row.type, shape).first->second.bytes += row.bytes;
    }
  }
  return all;
}

}  // namespace

Status Trials::Voice() {
  const fs::path models = folder_ / "voice", checked = folder_ / "voice.npz";
  RONDO_TRY(WriteModels(settings_.corpus, models));
  load::Load load{.model = "voice",
                  .width = kFrame,
                  .replaced = 0.01,
                  .interval = load::Seconds(static_cast<double>(kFrame) / kRate),
                  .warm_up = load::Seconds(settings_.warm_up_seconds),
                  .duration = load::Seconds(settings_.trial_seconds),
                  .p99_limit = load::Seconds(settings_.p99_ms.value_or(10) / 1e3),
                  .phases = kPhases};
  RONDO_ASSIGN(load.sound, NoisySpeech(settings_.speech));
  RONDO_ASSIGN(auto server, StartServer(models, kFullLoad.route));
  const Client client(server->address());
  RONDO_ASSIGN(const v1::ModelInfo model, client.FindModel(load.model));
  RONDO_ASSIGN(const NamedTensors outputs, RunChecked(client, load.sound));
  RONDO_ASSIGN(const std::string file, SerializeNpz(outputs));
  RONDO_TRY(WriteFile(checked, file));

  constexpr LoadKind kKind = {.name = "voice", .figure = "capacity"};
  const auto search = [&](std::string_view figure, int64_t first, bool packed) -> Status {
    const auto load_of = [&](int64_t sequences) {
      load.sequences = sequences;
      const int64_t fewest = (sequences + kMostInMessage - 1) / kMostInMessage;
      load.batch = packed ? (sequences + fewest - 1) / fewest : BatchOf(kKind, sequences);
      return load;
    };
    RONDO_ASSIGN(const Measured held, FindMostHeld(*server, kKind, first, load_of));
    Record(kKind.name, held.sequences, figure, static_cast<double>(held.sequences));
    if (held.sequences == 0) return {};
    Record(kKind.name, held.sequences, "sequences_to_a_call", static_cast<double>(held.batch));
    return RecordLatency(kKind.name, held);
  };
  const bool on_gpu = IsOnGpu(model);
  const int64_t first = std::max<int64_t>(settings_.sequences / (on_gpu ? 1 : kFewerOnCpu), 1);
  RONDO_TRY(search(kKind.figure, first, /*packed=*/false));
  if (!on_gpu) {
    // Twice as long, so that a backlog that grows slowly shows too. Only throughput counts, so the
    // sequences go in as few messages as hold them.
    load.duration *= 2;
    load.p99_limit = load::Seconds(0.25);
    RONDO_TRY(search("real_time", first, /*packed=*/true));
  }
  server.reset();
  return RunScript("voice.py", {models, checked}, /*serves=*/false);
}

}  // namespace rondo::bench
