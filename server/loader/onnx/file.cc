#include "server/loader/onnx/file.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <functional>
#include <map>
#include <utility>

#include "base/text.h"

namespace rondo::onnx {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::pair<int32_t, DType>, 10> kTypes = {{{1, DType::kF32},
                                                               {2, DType::kU8},
                                                               {3, DType::kI8},
                                                               {5, DType::kI16},
                                                               {6, DType::kI32},
                                                               {7, DType::kI64},
                                                               {9, DType::kBool},
                                                               {10, DType::kF16},
                                                               {11, DType::kF64},
                                                               {16, DType::kBF16}}};

// What one Protobuf message holds, less some room.
constexpr uint64_t kMaxBytes = uint64_t{2000} << 20;

// ONNX Runtime supports none before it, and can crash on their recurrent nodes.
constexpr int64_t kOldestOpset = 7;

bool IsStandardDomain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

Status CheckOpset(const Model::OperatorSet& set) {
  if (!IsStandard(set)) return {};
  if (set.version() >= kOldestOpset && std::in_range<int32_t>(set.version())) return {};
  return Invalid("its opset is {}; export it with opset {} or later", set.version(), kOldestOpset);
}

Result<fs::path> Locate(const fs::path& folder, const std::string& location) {
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  fs::path path = fs::weakly_canonical(root / location, error);
  if (root.empty() || location.contains('\0') ||
      std::ranges::mismatch(root, path).in1 != root.end()) {
    return Invalid("its external data {} lie outside the model's folder", Quoted(location));
  }
  if (fs::is_regular_file(path, error)) return path;
  return Invalid("its external data {} are missing; put that file beside it", Quoted(location));
}

// By its type and shape. One that overflows fails CheckBytes.
std::optional<uint64_t> DeclaredBytes(const Tensor& tensor) {
  return TypeOf(tensor.data_type()).transform([&](DType type) {
    return std::ranges::fold_left(tensor.dims(), static_cast<uint64_t>(SizeOf(type)),
                                  std::multiplies<uint64_t>());
  });
}

Status ReadExternalData(const fs::path& folder, Tensor& tensor, uint64_t& room) {
  if (tensor.data_location() == 0) return {};
  std::map<std::string, std::string> entries;
  for (const Tensor::Entry& entry : tensor.external_data()) entries[entry.key()] = entry.value();
  RONDO_ASSIGN(const fs::path path, Locate(folder, entries["location"]));
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  uint64_t offset = 0, length = 0;
  const auto read = [&](const char* key, uint64_t absent, uint64_t& to) {
    to = absent;
    return !entries.contains(key) || absl::SimpleAtoi(entries[key], &to);
  };
  if (error || !read("offset", 0, offset) || offset > size ||
      !read("length", DeclaredBytes(tensor).value_or(size - offset), length) ||
      length > size - offset) {
    return Invalid("tensor {} leaves its external data {}: is that file cut short?",
                   Quoted(tensor.name()), Quoted(entries["location"]));
  }
  if (length > room) {
    return Fail(Code::kResourceExhausted,
                "with its external data it is past --max-model-bytes, or past the {} bytes that an "
                "ONNX model may have",
                kMaxBytes);
  }
  room -= length;
  std::string& bytes = *tensor.mutable_raw_data();
  bytes.resize(length);
  if (!std::ifstream(path, std::ios::binary)
           .seekg(static_cast<std::streamoff>(offset))
           .read(bytes.data(), std::ssize(bytes))) {
    return Invalid("its external data {} cannot be read", Quoted(entries["location"]));
  }
  tensor.clear_external_data();
  tensor.clear_data_location();
  return {};
}

// ONNX Runtime believes a tensor's shape: it copies that many bytes, or allocates them.
Status CheckBytes(const Tensor& tensor) {
  const std::string name = "tensor " + Quoted(tensor.name());
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  if (const std::optional<DType> type = TypeOf(tensor.data_type()); type && tensor.has_raw_data()) {
    return CheckSize(name, *type, shape, tensor.raw_data().size());
  }
  const double bits = 8 * static_cast<double>(tensor.ByteSizeLong());
  if (std::abs(std::ranges::fold_left(shape, 1.0, std::multiplies())) <= bits) return {};
  return Invalid("{} has too few values for its shape, {}", name, ShapeText(shape));
}

}  // namespace

Result<Model> Parse(std::string_view bytes, const ExternalData& external) {
  Model model;
  if (bytes.size() > kMaxBytes || !model.ParseFromString(bytes) || !model.has_graph()) {
    return Invalid("its {} bytes are no ONNX model: is the file cut short?", bytes.size());
  }
  if (!IsSavedModule(model)) model.clear_training_info();
  RONDO_TRY(ForEach<Model::OperatorSet>(model, CheckOpset));
  uint64_t room =
      std::min<uint64_t>(kMaxBytes - bytes.size(), std::max<int64_t>(external.max_bytes, 0));
  RONDO_TRY(ForEach<Tensor>(model, [&](Tensor& tensor) -> Status {
    RONDO_TRY(ReadExternalData(external.folder, tensor, room));
    return CheckBytes(tensor);
  }));
  return model;
}

bool IsSavedModule(const Model& file) {
  return std::ranges::contains(file.metadata_props(), "rondo.frozen", &Tensor::Entry::key);
}

Status ForEach(google::protobuf::Message& message, const google::protobuf::Descriptor* type,
               const std::function<Status(google::protobuf::Message&)>& visit) {
  const google::protobuf::Reflection& parts = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  parts.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated())
      RONDO_TRY(ForEach(*parts.MutableMessage(&message, field), type, visit));
    for (int index = 0; field->is_repeated() && index < parts.FieldSize(message, field); ++index) {
      RONDO_TRY(ForEach(*parts.MutableRepeatedMessage(&message, field, index), type, visit));
    }
  }
  return message.GetDescriptor() == type ? visit(message) : Status();
}

std::optional<DType> TypeOf(int32_t number) {
  const auto* found = std::ranges::find(kTypes, number, &std::pair<int32_t, DType>::first);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

int32_t NumberOf(DType type) {
  const auto* found = std::ranges::find(kTypes, type, &std::pair<int32_t, DType>::second);
  return found == kTypes.end() ? 0 : found->first;
}

Result<Port> PortOf(const Value& value, std::optional<Shape> shape) {
  const Value::TensorType& declared = value.type().tensor_type();
  const std::optional<DType> type = TypeOf(declared.elem_type());
  if (!type) {
    return Fail(
        Code::kUnimplemented,
        "{} is no tensor of floats, signed integers, bytes or booleans (its ONNX type is {})",
        Quoted(value.name()), declared.elem_type());
  }
  if (declared.has_shape()) {
    shape.emplace();
    for (const Value::Dimension& size : declared.shape().dim())
      shape->push_back(size.dim_value() > 0 ? size.dim_value() : kAnySize);
  }
  if (!shape) return Invalid("{} has no declared rank", Quoted(value.name()));
  int64_t elements = 1;
  for (const int64_t size : *shape)
    elements = __builtin_mul_overflow(elements, std::abs(size), &elements) ? kMaxBytes : elements;
  if (shape->size() > kMaxRank || std::cmp_greater_equal(elements, kMaxBytes)) {
    return Invalid("{} has more axes or values than a message holds", Quoted(value.name()));
  }
  return Port{value.name(), *type, *std::move(shape)};
}

const Attribute* FindAttribute(const Node& node, std::string_view name) {
  const auto found = std::ranges::find(node.attribute(), name, &Attribute::name);
  return found == node.attribute().end() ? nullptr : &*found;
}

int64_t IntegerAttribute(const Node& node, std::string_view name, int64_t absent) {
  const Attribute* attribute = FindAttribute(node, name);
  return attribute == nullptr ? absent : attribute->i();
}

bool IsStandard(const Model::OperatorSet& set) { return IsStandardDomain(set.domain()); }

bool IsStandard(const Node& node) { return IsStandardDomain(node.domain()); }

bool IsRecurrent(const Node& node) {
  return IsStandard(node) &&
         (node.op_type() == "LSTM" || node.op_type() == "GRU" || node.op_type() == "RNN");
}

}  // namespace rondo::onnx
