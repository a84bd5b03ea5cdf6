#include "server/rpc/http/json_request.h"

#include <utility>

#include "base/text.h"
#include "proto/inference_types.h"
#include "server/rpc/http/json_values.h"

namespace rondo::http {
namespace {

constexpr size_t kMaxTensors = 4096;

template <typename T>
Status Store(Result<T> read, auto& to) {
  RONDO_ASSIGN(to, std::move(read));
  return {};
}

template <typename T>
Result<std::vector<T>> ReadList(JsonReader& reader, size_t most, std::string_view items,
                                const auto& read) {
  std::vector<T> list;
  RONDO_TRY(reader.ReadArray([&]() -> Status {
    if (list.size() == most) return Invalid("the JSON has more than {} {}", most, items);
    return Store(read(), list.emplace_back());
  }));
  return list;
}

Result<Shape> ReadShape(JsonReader& reader) {
  return ReadList<int64_t>(reader, kMaxRank, "sizes in a shape", [&]() -> Result<int64_t> {
    RONDO_ASSIGN(const std::string_view word, reader.ReadWord());
    if (const auto size = ParseNumber<int64_t>(word); size && *size >= 0) return *size;
    return Invalid("a shape has the size {:.40}; it needs whole numbers from 0", word);
  });
}

class InputReader {
 public:
  InputReader(JsonReader& reader, std::string_view& binary) : reader_(reader), binary_(binary) {}

  Result<JsonInput> Read() {
    const Status read =
        reader_.ReadObject([&](const std::string& key) { return ReadMember(key); }).and_then([&] {
          return Complete();
        });
    if (read) return std::move(input_);
    return Invalid("{}: {}", name_ ? "input " + Quoted(*name_) : "an input", read.error().message);
  }

 private:
  Status ReadMember(const std::string& key) {
    if (key == "name") return Store(reader_.ReadString(), name_);
    if (key == "shape") return Store(ReadShape(reader_), shape_);
    if (key == "parameters") return Store(ReadParameters(reader_), input_.parameters);
    if (key == "datatype") {
      RONDO_ASSIGN(const std::string name, reader_.ReadString());
      type_ = ParseInferenceType(name);
      if (type_) return {};
      return Invalid("no model here takes the datatype {}; FP32 and INT64 are usual", Quoted(name));
    }
    if (key != "data") return reader_.Skip();
    has_data_ = true;
    if (type_) return ReadValues(reader_, *type_, input_.tensor.bytes);
    data_before_type_ = reader_;
    return reader_.Skip();
  }

  Status Complete() {
    if (!name_ || !type_ || !shape_)
      return Invalid(R"(it needs a "name", a "datatype" and a "shape")");
    input_.name = *name_;
    Tensor& tensor = input_.tensor;
    tensor.type = *type_;
    tensor.shape = *shape_;
    if (data_before_type_) RONDO_TRY(ReadValues(*data_before_type_, tensor.type, tensor.bytes));
    RONDO_ASSIGN(const auto size, CountOf(input_.parameters, "binary_data_size"));
    input_.shared = input_.parameters.contains("shared_memory_region");
    if (has_data_ + size.has_value() + input_.shared != 1)
      return Invalid(R"(it needs just one of "data", a binary_data_size and shared memory)");
    if (input_.shared) return {};
    if (size) RONDO_TRY(TakeBinary(*size));
    Status fits = CheckSize("it", tensor.type, tensor.shape, tensor.bytes.size());
    if (fits || size) return fits;
    return Invalid("it has {} values, which do not fit its shape {}",
                   std::ssize(tensor.bytes) / SizeOf(tensor.type), ShapeText(tensor.shape));
  }

  Status TakeBinary(size_t size) {
    if (size > binary_.size()) {
      return Invalid(
          "its binary_data_size is {}, but only {} bytes are left after the JSON "
          "(Inference-Header-Content-Length)",
          size, binary_.size());
    }
    input_.tensor.bytes = binary_.substr(0, size);
    binary_.remove_prefix(size);
    return {};
  }

  JsonReader& reader_;
  std::string_view& binary_;
  JsonInput input_;
  std::optional<std::string> name_;
  std::optional<DType> type_;
  std::optional<Shape> shape_;
  bool has_data_ = false;
  std::optional<JsonReader> data_before_type_;
};

Result<JsonOutput> ReadOutput(JsonReader& reader) {
  JsonOutput output;
  RONDO_TRY(reader.ReadObject([&](const std::string& key) {
    if (key == "name") return Store(reader.ReadString(), output.name);
    return key == "parameters" ? Store(ReadParameters(reader), output.parameters) : reader.Skip();
  }));
  if (output.name.empty()) return Invalid(R"(each of the "outputs" needs a "name")");
  return output;
}

Result<JsonParameter> ReadParameter(JsonReader& reader) {
  if (reader.Peek() == '"') return reader.ReadString();
  RONDO_ASSIGN(const std::string_view word, reader.ReadWord());
  if (word == "true" || word == "false") return JsonParameter(word == "true");
  if (const auto value = ParseNumber<int64_t>(word)) return *value;
  if (const auto value = ParseNumber<uint64_t>(word)) return *value;
  if (const auto value = ParseNumber<double>(word)) return *value;
  return Invalid("a parameter has the value {:.40}, which is out of range", word);
}

}  // namespace

Result<JsonParameters> ReadParameters(JsonReader& reader) {
  JsonParameters parameters;
  RONDO_TRY(reader.ReadObject([&](const std::string& key) {
    const bool nested = reader.Peek() == '{' || reader.Peek() == '[';
    return nested ? reader.Skip() : Store(ReadParameter(reader), parameters[key]);
  }));
  return parameters;
}

Result<std::vector<JsonInput>> ReadInputs(JsonReader& reader, std::string_view& binary) {
  return ReadList<JsonInput>(reader, kMaxTensors, "inputs",
                             [&] { return InputReader(reader, binary).Read(); });
}

Result<JsonRequest> ReadJsonRequest(std::string_view json, std::string_view binary) {
  JsonReader reader(WithoutByteOrderMark(json));
  JsonRequest request;
  RONDO_TRY(reader.ReadObject([&](const std::string& key) {
    if (key == "id") return Store(reader.ReadString(), request.id);
    if (key == "parameters") return Store(ReadParameters(reader), request.parameters);
    if (key == "inputs") return Store(ReadInputs(reader, binary), request.inputs);
    if (key != "outputs") return reader.Skip();
    const auto read = [&] { return ReadOutput(reader); };
    return Store(ReadList<JsonOutput>(reader, kMaxTensors, "outputs", read), request.outputs);
  }));
  RONDO_TRY(reader.ExpectEnd());
  constexpr size_t kMaxIdBytes = 4 << 10;  // The response repeats it.
  if (request.id.size() > kMaxIdBytes)
    return Invalid(R"(the "id" has {} bytes; the limit is {})", request.id.size(), kMaxIdBytes);
  if (request.inputs.empty()) {
    return Invalid(R"(the request needs "inputs": a list of tensors, each with a "name", )"
                   R"(a "datatype", a "shape" and "data")");
  }
  if (!binary.empty())
    return Invalid("the body ends in {} bytes that no binary_data_size counts", binary.size());
  return request;
}

Result<std::optional<bool>> FlagOf(const JsonParameters& parameters, std::string_view name) {
  const auto found = parameters.find(name);
  if (found == parameters.end()) return std::nullopt;
  if (const bool* flag = std::get_if<bool>(&found->second)) return std::optional(*flag);
  return Invalid("{} needs to be a bool", name);
}

Result<std::optional<int64_t>> CountOf(const JsonParameters& parameters, std::string_view name) {
  const auto found = parameters.find(name);
  if (found == parameters.end()) return std::nullopt;
  if (const int64_t* count = std::get_if<int64_t>(&found->second); count && *count >= 0)
    return *count;
  return Invalid("{} needs to be a whole number from 0", name);
}

}  // namespace rondo::http
