#include "client/cli/sound_outputs.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "client/cli/output_files.h"
#include "client/cli/playback.h"
#include "client/cli/sound.h"
#include "client/cli/tensor_files.h"

namespace rondo::cli {

Shape SoundOutputs::Output::shape(int64_t channels) const {
  Shape shape = {rows};
  if (channels > 1) shape.push_back(channels);
  if (!info.audio()) shape.push_back(width);
  return shape;
}

Result<std::vector<size_t>> SoundOutputs::Choose(const OutputFile& file) const {
  const FileFormat format = FormatOfOutput(file.path);
  const bool audio = format == FileFormat::kAudio;
  const bool several = format == FileFormat::kSafetensors || format == FileFormat::kNpz;
  const auto where = [&](auto fits) {
    return std::views::iota(size_t{0}, outputs_.size()) |
           std::views::filter([&](size_t at) { return fits(outputs_[at].info); }) |
           std::ranges::to<std::vector>();
  };
  const auto names = [&](const std::vector<size_t>& some) {
    return Abridged(
        some | std::views::transform([&](size_t at) { return Quoted(outputs_[at].info.name()); }));
  };
  const std::vector<size_t> all = where([](const auto& /*info*/) { return true; });
  const std::string path = JsonString(file.path.native());
  const std::vector<size_t> named =
      file.output.empty() ? all
                          : where([&](const auto& info) { return info.name() == file.output; });
  if (named.empty())
    return Invalid("there is no output {} to save; there are {}", Quoted(file.output), names(all));
  std::vector<size_t> chosen = named;
  std::erase_if(chosen, [&](size_t at) {
    if (!several) return outputs_[at].info.audio() != audio;
    return std::ranges::any_of(targets_, [&](const Target& other) {
      return other.audio && std::ranges::contains(other.outputs, at);
    });
  });
  if (chosen.empty() && audio) {
    return Invalid(
        "{} is an audio file, but {} is not audio; end the name in .csv, .npz or .safetensors",
        path, names(named));
  }
  if (chosen.empty()) chosen = named;
  if (several || chosen.size() == 1) return chosen;
  return Invalid("{} holds one output, and there are {}; choose with --save NAME=FILE", path,
                 names(chosen));
}

Result<SoundOutputs> SoundOutputs::Create(const FileCall& call,
                                          std::vector<v1::PipelineOutput> outputs,
                                          const AudioFormat& format) {
  SoundOutputs made;
  made.format_ = format;
  made.outputs_.reserve(outputs.size());
  for (v1::PipelineOutput& info : outputs) made.outputs_.push_back({.info = std::move(info)});
  const auto is_audio = [](const OutputFile& file) {
    return FormatOfOutput(file.path) == FileFormat::kAudio;
  };
  std::vector<OutputFile> files = call.outputs;
  std::ranges::stable_partition(files, is_audio);
  made.files_.reserve(files.size());
  for (const OutputFile& name : files) {
    Target target{.name = name};
    RONDO_ASSIGN(target.outputs, made.Choose(name));
    RONDO_ASSIGN(NewFile file, NewFile::Create(name.path));
    made.files_.push_back(std::move(file));
    if (is_audio(name)) {
      if (format.rate == 0) RONDO_TRY(SerializeTensors(name, {}));
      RONDO_ASSIGN(target.audio, AudioWriter::Open(made.files_.back(), format));
    } else if (FormatOfOutput(name.path) != FileFormat::kCsv) {
      for (const size_t at : target.outputs) made.outputs_[at].kept = true;
    }
    made.targets_.push_back(std::move(target));
  }
  return made;
}

std::string SoundOutputs::HeaderOf(const Output& output, char delimiter) const {
  std::vector<std::string> names;
  if (format_.rate > 0) names.emplace_back("seconds");
  for (int64_t channel = 1; channel <= format_.channels; ++channel) {
    const std::string& name = output.info.name();
    std::ranges::move(
        ColumnNames(format_.channels > 1 ? Format("{}_ch{}", name, channel) : name, output.width),
        std::back_inserter(names));
  }
  return Join(names, {&delimiter, 1}) + '\n';
}

std::string SoundOutputs::LinesOf(const Output& output, const std::vector<float>& values,
                                  char delimiter) const {
  std::string text;
  auto row = static_cast<double>(output.rows);
  for (const auto line : values | std::views::chunk(format_.channels * output.width)) {
    const double seconds = output.info.start_seconds() + row++ * output.info.row_seconds();
    // To a nanosecond, and never minus zero.
    if (format_.rate > 0)
      text += Format("{:.15g}{}", std::round(seconds * 1e9) / 1e9 + 0, delimiter);
    for (const float value : line) text += Format("{}{}", value, delimiter);
    text.back() = '\n';
  }
  return text;
}

Status SoundOutputs::Append(std::string_view name, const TensorView& rows) {
  const auto output = std::ranges::find(
      outputs_, name, [](const Output& of) -> std::string_view { return of.info.name(); });
  if (output == outputs_.end() || rows.shape.empty() || rows.shape[0] % format_.channels != 0)
    return ShapesChanged();
  const int64_t count = rows.shape[0] / format_.channels;
  const int64_t width = Elements({rows.shape.begin() + 1, rows.shape.end()});
  if (count == 0) {
    if (output->rows == 0 && width > 0) output->width = width;
    return {};
  }
  if (width == 0 || ((output->rows > 0 || output->info.audio()) && width != output->width))
    return ShapesChanged();
  output->width = width;
  const std::vector<float> values = SwapAxes(FloatsOf(rows), format_.channels, count);
  for (auto [target, file] : std::views::zip(targets_, files_)) {
    if (!std::ranges::contains(target.outputs, static_cast<size_t>(output - outputs_.begin())))
      continue;
    if (target.audio) RONDO_TRY(target.audio->Write(values));
    if (FormatOfOutput(file.path()) != FileFormat::kCsv) continue;
    const char delimiter = DelimiterOf(file.path());
    if (!std::exchange(target.has_header, true))
      RONDO_TRY(file.Write(HeaderOf(*output, delimiter)));
    RONDO_TRY(file.Write(LinesOf(*output, values, delimiter)));
  }
  if (output->kept) output->values.insert(output->values.end(), values.begin(), values.end());
  output->rows += count;
  return {};
}

Status SoundOutputs::Finish(Target& target, NewFile& file) const {
  if (target.audio) return target.audio->Finish();
  if (FormatOfOutput(file.path()) == FileFormat::kCsv) {
    if (target.has_header) return {};
    return file.Write(HeaderOf(outputs_[target.outputs[0]], DelimiterOf(file.path())));
  }
  NamedTensors tensors;
  for (const size_t at : target.outputs) {
    const Output& output = outputs_[at];
    tensors[output.info.name()] = Tensor::FromFloats(output.shape(format_.channels), output.values);
  }
  RONDO_ASSIGN(const std::string bytes, SerializeTensors(target.name, tensors));
  return file.Write(bytes);
}

Status SoundOutputs::Commit(std::string_view how) {
  for (auto [target, file] : std::views::zip(targets_, files_)) RONDO_TRY(Finish(target, file));
  RONDO_TRY(CommitAll(files_));
  std::vector<std::string> written, left;
  for (size_t at = 0; at < outputs_.size(); ++at) {
    const Output& output = outputs_[at];
    const auto has = [&](const Target& target) {
      return std::ranges::contains(target.outputs, at);
    };
    (std::ranges::any_of(targets_, has) ? written : left)
        .push_back(output.info.name() + " " + ShapeText(output.shape(format_.channels)));
  }
  const std::string more = left.empty() ? "" : Format("; another -o would save {}", Abridged(left));
  std::fputs(Format("{} ({}){}\n", Abridged(written), how, more).c_str(), stderr);
  return {};
}

}  // namespace rondo::cli
