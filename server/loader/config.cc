#include "server/loader/config.h"

#include <absl/strings/ascii.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>

#include "base/text.h"
#include "files/file.h"
#include "files/json_depth.h"
#include "server/loader/folders.h"

namespace rondo {
namespace {

// Where the string that opens at `at` ends.
size_t EndOfString(std::string_view text, size_t at) {
  const char quote = text[at];
  for (++at; at < text.size() && text[at] != quote; ++at) at += text[at] == '\\' ? 1 : 0;
  return at + 1;
}

// With spaces in their place, so that the parser's lines and columns hold.
Result<std::string> WithoutComments(std::string_view text) {
  std::string json(text);
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    size_t end = at;
    if (rest.starts_with("//") || rest.starts_with('#')) {
      end = std::min(text.find_first_of("\r\n", at), text.size());
    } else if (rest.starts_with("/*")) {
      end = text.find("*/", at + 2);
      if (end == std::string::npos) return Invalid("the config has a /* without its */");
      end += 2;
    } else {
      at = rest.starts_with('"') || rest.starts_with('\'') ? EndOfString(text, at) : at + 1;
    }
    for (; at < end; ++at) json[at] = text[at] == '\n' ? '\n' : ' ';
  }
  return json;
}

}  // namespace

Result<std::string> ReadConfig(const std::filesystem::path& path) {
  constexpr int64_t kMaxBytes = 1 << 20;
  if (std::error_code error; std::filesystem::is_other(path, error))
    return Invalid("the config is a pipe or a device, not a file");
  if (const int64_t bytes = FileSize(path); bytes > kMaxBytes) {
    return Invalid("the config has {} bytes; the limit is {}", bytes, kMaxBytes);
  }
  if (!IsThere(path)) return "{}";
  RONDO_ASSIGN(std::string text, ReadFile(path));
  if (text.contains('\0')) return Invalid("the config is not UTF-8 text; save it as that");
  return text;
}

Result<v1::ModelConfig> ParseConfig(std::string_view text) {
  RONDO_ASSIGN(const std::string json, WithoutComments(WithoutByteOrderMark(text)));
  if (absl::StripAsciiWhitespace(json).empty())
    return Invalid("the config is empty; write {{}} in it, or remove it");
  RONDO_TRY(CheckJsonDepth("the config", json));
  v1::ModelConfig config;
  using google::protobuf::util::JsonStringToMessage;
  absl::Status status = JsonStringToMessage(json, &config);
  // That joins the lists of a key that comes twice, which a Struct refuses.
  google::protobuf::Struct keys;
  status.Update(JsonStringToMessage(json, &keys));
  if (status.ok()) return config;
  std::string cause(status.message());
  absl::RemoveExtraAsciiWhitespace(&cause);
  return Invalid("the config does not parse: {}", JsonString(cause));
}

Result<DType> PrecisionOf(const v1::ModelConfig& config) {
  if (config.precision().empty()) return DType::kF32;
  if (config.precision() == "int8") return DType::kI8;
  if (const std::optional precision = ParsePrecision(config.precision())) return *precision;
  return Invalid("the config's precision is {}; there are f32, f16, bf16 and int8",
                 Quoted(config.precision()));
}

std::string ConfigText(const v1::ModelConfig& config) {
  std::string json;
  const absl::Status status = google::protobuf::util::MessageToJsonString(config, &json);
  return status.ok() ? json : "{}";
}

std::string ConfigBytes(const v1::ModelConfig& config) {
  std::string bytes;
  bytes.resize(config.ByteSizeLong());
  google::protobuf::io::ArrayOutputStream array(bytes.data(), static_cast<int>(bytes.size()));
  google::protobuf::io::CodedOutputStream coded(&array);
  coded.SetSerializationDeterministic(true);
  config.SerializeWithCachedSizes(&coded);
  coded.Trim();
  return bytes;
}

}  // namespace rondo
