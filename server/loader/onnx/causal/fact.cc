#include "server/loader/onnx/causal/fact.h"

#include <algorithm>
#include <cmath>

#include "server/loader/onnx/file.h"
#include "server/model/rearrange.h"

namespace rondo::onnx::causal {
namespace {

template <typename Number>
TensorView ViewOf(const google::protobuf::RepeatedField<Number>& field, DType type) {
  return {type,
          {field.size()},
          {reinterpret_cast<const char*>(field.data()), field.size() * sizeof(Number)}};
}

// The field that holds its elements.
TensorView Stored(const Tensor& tensor, DType type) {
  if (tensor.has_raw_data())
    return {type, {std::ssize(tensor.raw_data()) / SizeOf(type)}, tensor.raw_data()};
  if (type == DType::kF32) return ViewOf(tensor.float_data(), type);
  if (type == DType::kF64) return ViewOf(tensor.double_data(), type);
  if (type == DType::kI64) return ViewOf(tensor.int64_data(), type);
  return ViewOf(tensor.int32_data(), DType::kI32);
}

}  // namespace

Size Fact::SizeOf(int64_t axis) const {
  const auto* time = as<Steps>();
  if (time == nullptr || time->axis != axis) return {0, shape[axis]};
  const int64_t each = shape[axis] / time->width();
  return {each, each * time->extra, time->at_least};
}

Sizes Fact::ToSizes() const {
  if (const auto* sizes = as<Sizes>()) return *sizes;
  if (!constant) Decline("needs a small constant where it has another tensor");
  const rondo::Tensor values = Decode(*constant);
  const rondo::Tensor integers = Converted(values.view(), DType::kI64);
  if (Converted(integers.view(), values.type).bytes != values.bytes)
    LooksAhead("computes a fraction from the number of steps");
  Sizes sizes;
  for (const int64_t value : integers.view().ToIntegers()) sizes.push_back({0, value});
  return sizes;
}

std::vector<int64_t> Fact::ToIntegers() const {
  std::vector<int64_t> integers;
  for (const Size& size : ToSizes()) {
    if (size.open()) LooksAhead("has a setting that depends on the number of steps");
    integers.push_back(size.rest);
  }
  return integers;
}

rondo::Tensor Decode(const Tensor& tensor) {
  const DType type = TypeOf(tensor.data_type()).value_or(DType::kOpaque);
  if (type == DType::kOpaque) Decline("has a constant of an unknown type");
  const TensorView stored = Stored(tensor, type);
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  if (IsFloat(stored.type) != IsFloat(type) || stored.shape[0] != Elements(shape))
    Decline("has a constant that cannot be read");
  return {type, shape, Converted(stored, type).bytes};
}

Tensor Encode(const TensorView& tensor) {
  Tensor message;
  message.set_data_type(NumberOf(tensor.type));
  message.mutable_dims()->Assign(tensor.shape.begin(), tensor.shape.end());
  message.set_raw_data(tensor.bytes);
  return message;
}

bool IsAllZeros(const Tensor& tensor) {
  const std::optional<DType> type = TypeOf(tensor.data_type());
  return type && Stored(tensor, *type).bytes.find_first_not_of('\0') == std::string_view::npos;
}

}  // namespace rondo::onnx::causal
