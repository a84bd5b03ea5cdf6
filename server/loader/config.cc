#include "server/loader/config.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include "base/text.h"
#include "files/json_depth.h"

namespace rondo {

Result<v1::ModelConfig> ParseConfig(std::string_view json) {
  RONDO_TRY(CheckJsonDepth("the config", json));
  v1::ModelConfig config;
  using google::protobuf::util::JsonStringToMessage;
  absl::Status status = JsonStringToMessage(WithoutByteOrderMark(json), &config);
  // That joins the lists of a key that comes twice, which a Struct refuses.
  google::protobuf::Struct keys;
  status.Update(JsonStringToMessage(WithoutByteOrderMark(json), &keys));
  if (!status.ok()) return Invalid("the config does not parse: {}", JsonString(status.message()));
  return config;
}

Result<DType> PrecisionOf(const v1::ModelConfig& config) {
  if (config.precision().empty()) return DType::kF32;
  if (const std::optional precision = ParsePrecision(config.precision())) return *precision;
  return Invalid("the config's precision is {}; there are f32, f16 and bf16",
                 Quoted(config.precision()));
}

std::string ConfigText(const v1::ModelConfig& config) {
  std::string json;
  const absl::Status status = google::protobuf::util::MessageToJsonString(config, &json);
  return status.ok() ? json : "{}";
}

}  // namespace rondo
