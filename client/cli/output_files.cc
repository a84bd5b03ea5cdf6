#include "client/cli/output_files.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <ranges>

#include "base/text.h"
#include "client/cli/tensor_files.h"
#include "files/audio.h"
#include "files/csv.h"
#include "files/ending.h"
#include "files/numpy.h"
#include "files/safetensors.h"

namespace rondo::cli {
namespace {

namespace fs = std::filesystem;

// Those of other formats. A name with an ending that stands for none, or with no ending, gets
// safetensors.
constexpr auto kForeignEndings = std::to_array<std::string_view>(
    {".txt",      ".text", ".json", ".jsonl",  ".ndjson", ".yaml",    ".yml",     ".toml",
     ".xml",      ".html", ".md",   ".xls",    ".xlsx",   ".ods",     ".parquet", ".arrow",
     ".feather",  ".avro", ".orc",  ".db",     ".sqlite", ".msgpack", ".cbor",    ".pt",
     ".pth",      ".ckpt", ".pkl",  ".pickle", ".joblib", ".h5",      ".hdf5",    ".hdf",
     ".nc",       ".mat",  ".zarr", ".rds",    ".onnx",   ".pb",      ".binpb",   ".pbtxt",
     ".tfrecord", ".gguf", ".ark",  ".raw",    ".pcm",    ".f32",     ".m4a",     ".aac",
     ".mp4",      ".webm", ".wma",  ".png",    ".jpg",    ".jpeg",    ".tif",     ".tiff",
     ".svg",      ".pdf",  ".gz",   ".bz2",    ".xz",     ".zst",     ".zip",     ".tar",
     ".tgz"});

bool AreOneFile(const fs::path& one, const fs::path& other) {
  std::error_code error;
  if (fs::is_other(one, error)) return false;
  const fs::path whole = fs::weakly_canonical(fs::absolute(one, error), error);
  return !error && whole == fs::weakly_canonical(fs::absolute(other, error), error);
}

// Those that a file is for.
Result<NamedTensors> Choose(const OutputFile& file, const NamedTensors& all) {
  const std::string names = Abridged(all | std::views::keys);
  if (!file.output.empty()) {
    if (all.contains(file.output)) return NamedTensors{*all.find(file.output)};
    return Invalid("there is no output {} to save; there are {}", Quoted(file.output), names);
  }
  const FileFormat format = FormatOfOutput(file.path);
  if (format == FileFormat::kSafetensors || format == FileFormat::kNpz || all.size() == 1)
    return all;
  for (const char* name : {"y", "dx", "grad.x"}) {
    if (all.contains(name)) return NamedTensors{*all.find(name)};
  }
  return Invalid(
      "a {} file holds one tensor, and there are {}; write .npz, or give --save NAME=FILE",
      EndingOf(file.path), names);
}

std::string TextOf(const Tensor& tensor, int64_t index) {
  if (!IsFloat(tensor.type)) return std::to_string(IntegerAt(tensor.view(), index));
  double value = 0;
  Convert(&tensor.bytes[index * SizeOf(tensor.type)], tensor.type, &value, DType::kF64, 1);
  return tensor.type == DType::kF64 ? Format("{}", value) : Format("{}", static_cast<float>(value));
}

// The steps are on the first axis that is not a batch of 1.
Result<std::string> SerializeCsv(const fs::path& path, const std::string& name,
                                 const Tensor& tensor) {
  const Shape& shape = tensor.shape;
  if ((name == "y" || name == "dx") && shape.size() == 3 && shape[0] > 1 && shape[1] > 1) {
    return Invalid(
        "rondo cannot write {} {} to a CSV file, which holds one sequence; end the name in "
        ".safetensors, .npz or .npy",
        name, ShapeText(shape));
  }
  size_t axis = 0;
  while (axis + 2 < shape.size() && shape[axis] == 1) ++axis;
  const int64_t width = Elements(shape | std::views::drop(axis + 1) | std::ranges::to<Shape>());
  const char delimiter = DelimiterOf(path);
  std::string text = Join(ColumnNames(name, width), {&delimiter, 1}) + '\n';
  for (int64_t index = 0, count = Elements(shape); index < count; ++index) {
    text += TextOf(tensor, index);
    text += (index + 1) % width == 0 ? '\n' : delimiter;
  }
  return text;
}

}  // namespace

FileFormat FormatOfOutput(const fs::path& path) {
  const std::string ending = EndingOf(path);
  if (IsAudioEnding(ending)) return FileFormat::kAudio;
  if (ending == ".csv" || ending == ".tsv") return FileFormat::kCsv;
  if (ending == ".npy") return FileFormat::kNpy;
  return ending == ".npz" ? FileFormat::kNpz : FileFormat::kSafetensors;
}

Status CheckOutputName(const fs::path& path) {
  if (!std::ranges::contains(kForeignEndings, EndingOf(path))) return {};
  return Invalid(
      "rondo cannot write {} files such as {}; end the name in .safetensors, .npz or .npy, in "
      ".csv, "
      "or for audio in .wav, .flac or .ogg",
      EndingOf(path), JsonString(path.native()));
}

Status CheckDistinctFiles(const FileCall& call, bool input_has_tensors) {
  for (const auto [index, file] : std::views::enumerate(call.outputs)) {
    const std::string name = JsonString(file.path.native());
    if (file.path == "-") return Invalid(R"("-" is no output; give a file's name)");
    if (!input_has_tensors && AreOneFile(file.path, call.input))
      return Invalid("the output {} would replace the input; give it another name", name);
    for (const OutputFile& earlier : call.outputs | std::views::take(index)) {
      if (AreOneFile(file.path, earlier.path)) return Invalid("two outputs are named {}", name);
    }
  }
  return {};
}

Result<std::string> SerializeTensors(const OutputFile& file, const NamedTensors& tensors) {
  switch (FormatOfOutput(file.path)) {
    case FileFormat::kSafetensors:
      return SerializeSafetensors(tensors);
    case FileFormat::kNpz:
      return SerializeNpz(tensors);
    case FileFormat::kNpy:
      return SerializeNpy(tensors.begin()->second);
    case FileFormat::kCsv:
      return SerializeCsv(file.path, tensors.begin()->first, tensors.begin()->second);
    case FileFormat::kAudio:
      break;
  }
  return Invalid(
      "rondo cannot write {} as audio, which needs a rate: that of an audio file that it reads, or "
      "of a pipeline; end the name in .safetensors, .npz or .npy",
      JsonString(file.path.native()));
}

char DelimiterOf(const fs::path& path) { return EndingOf(path) == ".tsv" ? '\t' : ','; }

std::vector<std::string> ColumnNames(std::string_view output, int64_t count) {
  std::vector<std::string> names(count);
  for (int64_t index = 0; index < count; ++index)
    names[index] = CsvCell(count == 1 ? std::string(output) : Format("{}_{}", output, index));
  return names;
}

Status CommitAll(std::span<NewFile> files) {
  for (NewFile& file : files) RONDO_TRY(file.Sync());
  for (NewFile& file : files) RONDO_TRY(file.Commit());
  return {};
}

Status WriteOutputs(const FileCall& call, const NamedTensors& tensors, std::string_view how) {
  std::vector<NewFile> files;
  std::vector<std::string> written;
  for (const OutputFile& output : call.outputs) {
    RONDO_ASSIGN(const NamedTensors own, Choose(output, tensors));
    RONDO_ASSIGN(const std::string bytes, SerializeTensors(output, own));
    RONDO_ASSIGN(NewFile file, NewFile::Create(output.path));
    RONDO_TRY(files.emplace_back(std::move(file)).Write(bytes));
    for (const auto& [name, tensor] : own) written.push_back(name + " " + ShapeText(tensor.shape));
  }
  RONDO_TRY(CommitAll(files));
  std::fputs(Format("{} ({})\n", Abridged(written), how).c_str(), stderr);
  return {};
}

}  // namespace rondo::cli
