// The Open Inference Protocol's request in JSON, with Triton's binary tensors after it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "server/rpc/http/json_reader.h"

namespace rondo::http {

using JsonParameter = std::variant<bool, int64_t, uint64_t, double, std::string>;
using JsonParameters = std::map<std::string, JsonParameter, std::less<>>;

struct JsonInput {
  std::string name;
  Tensor tensor;
  bool shared = false;  // Its values are in shared memory. Otherwise its bytes fit its shape.
  JsonParameters parameters;
};

struct JsonOutput {
  std::string name;
  JsonParameters parameters;
};

struct JsonRequest {
  std::string id;
  JsonParameters parameters;
  std::vector<JsonInput> inputs;
  std::vector<JsonOutput> outputs;
};

Result<JsonRequest> ReadJsonRequest(std::string_view json, std::string_view binary);

// Reads a list of inputs. Those with a binary_data_size take their bytes off `binary`.
Result<std::vector<JsonInput>> ReadInputs(JsonReader& reader, std::string_view& binary);
// Reads an object, and leaves out the lists and objects within it.
Result<JsonParameters> ReadParameters(JsonReader& reader);

// Absent where there is none of that name.
Result<std::optional<bool>> FlagOf(const JsonParameters& parameters, std::string_view name);
Result<std::optional<int64_t>> CountOf(const JsonParameters& parameters, std::string_view name);

}  // namespace rondo::http
