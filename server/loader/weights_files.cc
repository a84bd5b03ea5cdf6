#include "server/loader/weights_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using enum WeightsFormat;

// An ending comes before any that it ends in.
constexpr auto kEndings = std::to_array<std::pair<std::string_view, WeightsFormat>>({
    {".safetensors", kSafetensors},
    {".onnx", kOnnx},
    {".pt", kPyTorch},
    {".pth", kPyTorch},
    {".ckpt", kPyTorch},
    {".bin", kPyTorch},
    {".pt.tar", kPyTorch},
    {".pth.tar", kPyTorch},
    {".ckpt.tar", kPyTorch},
    {".weights.h5", kKeras},
    {".h5", kKeras},
    {".hdf5", kKeras},
    {".keras", kKeras},
    {".pb", kTensorFlow},
    {".tflite", kTensorFlow},
    {".savedmodel", kTensorFlow},
    {".graphdef", kTensorFlow},
    {".safetensor", kOther},
    {".jit", kOther},
    {".pt2", kOther},
    {".ort", kOther},
    {".plan", kOther},
    {".engine", kOther},
    {".pdmodel", kOther},
    {".mlmodel", kOther},
    {".nemo", kOther},
    {".gguf", kOther},
});

// Empty for a pipe, which would block.
std::string FirstBytes(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return "";
  std::string bytes(32, '\0');
  std::ifstream file(path, std::ios::binary);
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

bool BeginsAsSafetensors(std::string_view bytes) {
  using std::string_view_literals::operator""sv;
  return bytes.size() > 4 && bytes.substr(4).starts_with("\0\0\0\0{"sv);
}

// As torch.save's archive does, or its older pickle.
bool BeginsAsCheckpoint(std::string_view bytes) {
  return !BeginsAsSafetensors(bytes) &&
         (bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\x02\x8a"));
}

std::string ForShell(const fs::path& path) {
  const std::string text = JsonString(fs::absolute(path).native());
  return absl::StrReplaceAll(text, {{"$", "\\$"}, {"`", "\\`"}});
}

std::string Remedy(const WeightsFile& file) {
  const std::string own = JsonString(file.path.native());
  const std::string onnx = JsonString((file.path.parent_path() / (file.stem + ".onnx")).native());
  switch (file.format) {
    case kPyTorch:
      return Format(
          "a PyTorch checkpoint can run code, so the server never loads one; convert it with "
          "python -m rondo convert {}",
          ForShell(file.path));
    case kKeras:
      return Format(
          "the server takes a Keras model as ONNX; load {} in Keras, call the model once, and "
          "export it with model.export({}, format=\"onnx\")",
          own, onnx);
    case kTensorFlow:
      return Format("the server takes a TensorFlow model as ONNX; have tf2onnx convert {} to {}",
                    own, onnx);
    default:
      return Format("{} is neither safetensors nor ONNX; export the model that it came from as {}",
                    own, onnx);
  }
}

}  // namespace

std::optional<WeightsFile> WeightsFile::Of(const fs::path& path) {
  const std::string name = path.filename();
  for (const auto& [ending, format] : kEndings) {
    if (absl::EndsWithIgnoreCase(name, ending))
      return WeightsFile{path, name.substr(0, name.size() - ending.size()), format};
  }
  return std::nullopt;
}

std::vector<WeightsFile> WeightsAmong(const Paths& paths) {
  std::vector<WeightsFile> files;
  for (const fs::path& path : paths) {
    if (std::optional file = WeightsFile::Of(path)) files.push_back(*std::move(file));
  }
  if (std::ranges::contains(files, kOnnx, &WeightsFile::format)) {
    std::erase_if(files, [](const WeightsFile& file) {  // An ONNX file's external data.
      if (file.path.extension() != ".bin") return false;
      const std::string bytes = FirstBytes(file.path);
      return !BeginsAsCheckpoint(bytes) && !BeginsAsSafetensors(bytes);
    });
  }
  std::ranges::stable_sort(files, {}, [](const WeightsFile& file) {
    const std::string ending = file.path.extension();
    return std::tuple(!file.servable(), ending != absl::AsciiStrToLower(ending), file.format);
  });
  return files;
}

// With the tag of its ir_version.
bool BeginsAsOnnx(const fs::path& path) { return FirstBytes(path).starts_with('\x08'); }

std::optional<std::string> DiagnoseWeights(const WeightsFile& file) {
  const std::string bytes = FirstBytes(file.path);
  const auto rename = [&](std::string_view content, std::string_view ending) {
    return Format("{} holds {}; rename it to {}", JsonString(file.path.native()), content,
                  JsonString(file.stem + std::string(ending)));
  };
  if (bytes.starts_with("version https://git-lfs")) {
    return Format("{} is only a pointer of Git LFS; fetch the file with git lfs pull",
                  JsonString(file.path.native()));
  }
  if (file.format != kSafetensors && BeginsAsSafetensors(bytes))
    return rename("safetensors", ".safetensors");
  if (file.format == kPyTorch && !BeginsAsCheckpoint(bytes)) {
    return Format(
        "{} does not begin as a PyTorch checkpoint does; rename it to {} if it is ONNX, and take "
        "it "
        "out of the folder if it is no model; otherwise {}",
        JsonString(file.path.native()), JsonString(file.stem + ".onnx"), Remedy(file));
  }
  if (!file.servable()) return Remedy(file);
  if (BeginsAsCheckpoint(bytes)) return rename("a PyTorch checkpoint", ".pt");
  return std::nullopt;
}

}  // namespace rondo
