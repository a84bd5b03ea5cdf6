#include "client/cli/input_files.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <ranges>

#include "base/text.h"
#include "client/cli/output_files.h"
#include "client/cli/tables.h"
#include "client/cli/tensor_files.h"
#include "files/ending.h"

namespace rondo::cli {
namespace {

bool IsTable(const FileCall& call) {
  constexpr auto kEndings = std::to_array<std::string_view>({".csv", ".tsv", ".tab", ".txt"});
  return std::ranges::contains(kEndings, EndingOf(call.input)) || call.csv.delimiter;
}

bool IsAudio(const std::filesystem::path& path) {
  // libsndfile reads none of these, and its error says so.
  constexpr auto kOthers =
      std::to_array<std::string_view>({".m4a", ".aac", ".mp4", ".webm", ".wma"});
  if (IsAudioEnding(EndingOf(path)) || std::ranges::contains(kOthers, EndingOf(path))) return true;
  // A pipe can be read only once, and a safetensors file may begin as an MP3 file does.
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  return std::ifstream(path).seekg(8).get() != '{' && AudioReader::Open(path).has_value();
}

Result<Input> OneSequence(const Table& table, const v1::ModelInfo& model, FileCall call) {
  RONDO_ASSIGN(NamedTensors tensors, TensorsOf(table, model, call));
  return Input{model, std::move(tensors), std::move(call),
               model.engine() == "graph" && !model.streamable()};
}

Result<Input> FromTable(const Client& client, FileCall call) {
  RONDO_ASSIGN(const v1::ModelInfo model, client.FindModel(call.model));
  RONDO_ASSIGN(const Table table, ReadTable(call, model));
  if (model.has_pipeline() || (model.frame() > 0 && table.columns == 1)) {
    constexpr double kFarPastFullScale = 64;
    const auto is_loud = [](double value) { return std::abs(value) > kFarPastFullScale; };
    if (model.has_pipeline() && std::ranges::any_of(table.values, is_loud)) {
      return Invalid(
          "{} has values past {}; a pipeline needs samples from -1 to 1, so divide 16-bit ones by "
          "32768",
          JsonString(call.input.native()), kFarPastFullScale);
    }
    const AudioFormat format{.rate = model.pipeline().sample_rate(), .channels = table.columns};
    return Input{model, Sound::Of({table.values.begin(), table.values.end()}, format), call};
  }
  return OneSequence(table, model, std::move(call));
}

Result<Input> FromAudio(const Client& client, FileCall call) {
  RONDO_ASSIGN(Sound sound, Sound::Open(call.input));
  RONDO_ASSIGN(const v1::ModelInfo model, client.FindModel(call.model));
  if (model.has_pipeline() || (model.streamable() && !model.last_step()))
    return Input{model, std::move(sound), call};
  if (sound.format.channels != 1) {
    return Invalid("{} has {} channels; model {} takes a whole recording, so give it one",
                   JsonString(call.input.native()), sound.format.channels, Quoted(call.model));
  }
  RONDO_ASSIGN(const std::vector<float> samples, sound.ReadAll());
  const Table table{std::ssize(samples), 1, {}, {samples.begin(), samples.end()}};
  RONDO_ASSIGN(Input input, OneSequence(table, model, std::move(call)));
  RONDO_TRY(CheckRate(input.call, model, sound.format));
  return input;
}

Result<Input> FromTensors(const Client& client, FileCall call) {
  RONDO_ASSIGN(NamedTensors tensors, ReadTensors(call));
  Result<v1::ModelInfo> model = client.FindModel(call.model);
  if (!model || !model->has_pipeline())
    return Input{std::move(model), std::move(tensors), std::move(call)};
  TakeGradients(model, tensors);
  RONDO_ASSIGN(Sound sound, Sound::Of(std::move(tensors), *model, call));
  return Input{std::move(model), std::move(sound), std::move(call)};
}

}  // namespace

Result<Input> ReadInput(const Client& client, const FileCall& call) {
  const bool table = IsTable(call), audio = !table && IsAudio(call.input);
  RONDO_TRY(CheckDistinctFiles(call, /*input_has_tensors=*/!table && !audio));
  if (!table && !call.csv.columns.empty()) return Invalid("--columns is for a CSV file");
  RONDO_ASSIGN(Input input, (table ? FromTable : audio ? FromAudio : FromTensors)(client, call));
  if (call.delay && !std::holds_alternative<Sound>(input.values))
    return Invalid("--delay is for a model from audio to audio");
  return input;
}

}  // namespace rondo::cli
