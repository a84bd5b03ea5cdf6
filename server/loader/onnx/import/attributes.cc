// Attributes, element types and constants.
#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "graph/interpreter.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/program.h"

namespace rondo::onnx::lowering {
namespace {

// By ONNX's numbers.
constexpr auto kTypeNames = std::to_array<std::string_view>(
    {"undefined", "f32",        "u8",     "i8",     "u16",        "i16",    "i32",
     "i64",       "string",     "bool",   "f16",    "f64",        "u32",    "u64",
     "complex64", "complex128", "bf16",   "f8e4m3", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz",
     "u4",        "i4",         "f4e2m1", "f8e8m0", "u2",         "i2"});

template <typename Field>
std::string_view BytesOf(const Field& field) {
  return {reinterpret_cast<const char*>(field.data()), field.size() * sizeof(*field.data())};
}

// The tensor's values as raw data. `narrowed` holds them where no field does.
std::string_view RawData(const Tensor& tensor, DType type, std::string& narrowed) {
  if (tensor.has_raw_data()) return tensor.raw_data();
  if (type == DType::kF32) return BytesOf(tensor.float_data());
  if (type == DType::kF64) return BytesOf(tensor.double_data());
  if (type == DType::kI64) return BytesOf(tensor.int64_data());
  for (const int32_t& value : tensor.int32_data()) {
    narrowed.append(reinterpret_cast<const char*>(&value), SizeOf(type));
  }
  return narrowed;
}

Literal LiteralOf(const TensorView& tensor) {
  const auto values = std::make_shared<graph::Constant::Values>();
  if (IsFloat(tensor.type)) {
    values->floats = tensor.ToFloats();
  } else if (tensor.type == DType::kBool) {
    for (const char byte : tensor.bytes) values->floats.push_back(byte != 0 ? 1 : 0);
  } else {
    for (const graph::Scalar value : graph::ToScalars(tensor)) {
      values->integers.push_back(value.integer);
    }
  }
  return {tensor.type, tensor.shape, values};
}

}  // namespace

DType ElementType(int64_t number) {
  if (number <= 0 || number >= std::ssize(kTypeNames)) {
    Decline("the engine has no tensors of ONNX's type {}", number);
  }
  const std::optional<DType> type = TypeOf(static_cast<int32_t>(number));
  if (!type || type == DType::kF64)
    Decline("the engine has no tensors of type {}", kTypeNames[number]);
  return *type;
}

Literal ReadLiteral(const Tensor& tensor) {
  const bool wide = TypeOf(tensor.data_type()) == DType::kF64;
  const DType type = wide ? DType::kF64 : ElementType(tensor.data_type());
  std::string narrowed;
  const TensorView view{
      type, {tensor.dims().begin(), tensor.dims().end()}, RawData(tensor, type, narrowed)};
  const Status sound = CheckSize("its tensor", type, view.shape, view.bytes.size());
  if (!sound) throw graph::BuildError{sound.error()};
  return LiteralOf(view);
}

Literal ReadConstant(std::string_view name, const Attribute& value) {
  if (name == "value") return ReadLiteral(value.t());
  if (name == "value_floats") {
    return LiteralOf({DType::kF32, {value.floats_size()}, BytesOf(value.floats())});
  }
  if (name == "value_ints") {
    return LiteralOf({DType::kI64, {value.ints_size()}, BytesOf(value.ints())});
  }
  if (name == "value_float") return LiteralOf({DType::kF32, {}, BytesOf(std::array{value.f()})});
  if (name == "value_int") return LiteralOf({DType::kI64, {}, BytesOf(std::array{value.i()})});
  Decline("the engine has no tensors of the type that attribute {} gives", Quoted(name));
}

const Attribute* Attributes::Find(std::string_view name) const {
  for (const auto& [own, value] : all_) {
    if (own == name) return value;
  }
  return nullptr;
}

int64_t Attributes::Int(std::string_view name) const {
  if (!Has(name)) Reject("it needs the attribute {}", name);
  return Find(name)->i();
}

int64_t Attributes::Int(std::string_view name, int64_t absent) const {
  return Has(name) ? Find(name)->i() : absent;
}

float Attributes::Float(std::string_view name, float absent) const {
  return Has(name) ? Find(name)->f() : absent;
}

std::string_view Attributes::Text(std::string_view name, std::string_view absent) const {
  return Has(name) && !Find(name)->s().empty() ? Find(name)->s() : absent;
}

std::vector<int64_t> Attributes::Ints(std::string_view name, std::vector<int64_t> absent) const {
  const Attribute* found = Find(name);
  if (found != nullptr && found->ints_size() > 0) {
    absent.assign(found->ints().begin(), found->ints().end());
  }
  return absent;
}

std::vector<float> Attributes::Floats(std::string_view name) const {
  if (!Has(name)) return {};
  return {Find(name)->floats().begin(), Find(name)->floats().end()};
}

std::vector<std::string_view> Attributes::Texts(std::string_view name) const {
  if (!Has(name)) return {};
  return {Find(name)->strings().begin(), Find(name)->strings().end()};
}

int64_t Attributes::Entries() const {
  int64_t entries = 0;
  for (const auto& [name, value] : all_) {
    entries +=
        value->ints_size() + value->floats_size() + value->strings_size() + std::ssize(value->s());
  }
  return entries;
}

DType Attributes::Element(std::string_view name, DType absent) const {
  return Has(name) ? ElementType(Int(name)) : absent;
}

}  // namespace rondo::onnx::lowering
