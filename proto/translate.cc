#include "proto/translate.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

// By their numbers on the wire.
constexpr std::array kTypes = {DType::kOpaque, DType::kF32, DType::kF16, DType::kBF16,
                               DType::kF64,    DType::kI32, DType::kI64, DType::kBool,
                               DType::kU8,     DType::kI8,  DType::kI16};
static_assert(kTypes.size() == v1::DataType_ARRAYSIZE);

Result<std::string_view> BytesOf(std::string_view name, DType type, const v1::Tensor& message,
                                 const FindShared& find) {
  if (!message.has_shared()) return message.data();
  if (!find) {
    return Invalid("{} has `shared`, which only Forward, Backward and Infer take; send its `data`",
                   name);
  }
  if (!message.data().empty()) return Invalid("{} has both `data` and `shared`; send one", name);
  return find(name, type, message.shared());
}

Result<TensorView> ViewAs(std::string_view name, DType type, const v1::Tensor& message,
                          const FindShared& find) {
  // Enough of the shape to be refused, if it is too long.
  const auto shape = message.shape() | std::views::take(kMaxRank + 1);
  TensorView view{type, {shape.begin(), shape.end()}};
  RONDO_ASSIGN(view.bytes, BytesOf(name, type, message, find));
  RONDO_TRY(CheckSize(name, type, view.shape, view.bytes.size()));
  return view;
}

Result<TensorView> ViewOfNamed(std::string_view what, std::string_view name,
                               const v1::Tensor& message, const FindShared& find) {
  const std::string label = Format("{} {}", what, Quoted(name));
  if (message.type() < v1::DATA_TYPE_F32 || message.type() > v1::DataType_MAX) {
    return Invalid("{} has type {}; it needs one of DataType's, from 1 to {}", label,
                   int{message.type()}, int{v1::DataType_MAX});
  }
  RONDO_ASSIGN(TensorView view, ViewAs(label, kTypes[message.type()], message, find));
  if (view.type == DType::kBool &&
      std::ranges::any_of(view.bytes, [](char value) { return value != 0 && value != 1; })) {
    return Invalid("{} is bool, so each of its bytes needs to be 0 or 1", label);
  }
  return view;
}

}  // namespace

v1::DataType ToProto(DType type) {
  return static_cast<v1::DataType>(std::ranges::find(kTypes, type) - kTypes.begin());
}

v1::Tensor ToProto(Tensor tensor) {
  v1::Tensor message;
  message.set_type(ToProto(tensor.type));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  message.set_data(std::move(tensor.bytes));
  return message;
}

v1::Tensor CopyToProto(const TensorView& view) {
  return ToProto(Tensor{view.type, view.shape, std::string(view.bytes)});
}

Result<DType> FromProto(std::string_view name, v1::DataType type) {
  if (type == v1::DATA_TYPE_I16) return DType::kI16;  // For a pipeline's audio.
  if (type > v1::DATA_TYPE_I64 && type <= v1::DataType_MAX) {
    return Invalid("{} has type {}; it needs floats, or i32 or i64 for token ids and lengths", name,
                   Name(kTypes[type]));
  }
  if (type < v1::DATA_TYPE_F32 || type > v1::DATA_TYPE_I64) {
    return Invalid("{} has type {}; a tensor is f32, f16, bf16, f64, i32 or i64 (1 to 6)", name,
                   int{type});
  }
  return kTypes[type];
}

Result<TensorView> ViewOf(std::string_view name, const v1::Tensor& message,
                          const FindShared& find) {
  RONDO_ASSIGN(const DType type, FromProto(name, message.type()));
  return ViewAs(name, type, message, find);
}

Result<std::optional<TensorView>> ViewIf(bool present, std::string_view name,
                                         const v1::Tensor& message, const FindShared& find) {
  if (!present) return std::nullopt;
  return ViewOf(name, message, find);
}

Result<Tensor> TakeTensor(std::string_view name, v1::Tensor& message) {
  RONDO_ASSIGN(TensorView view, ViewOf(name, message));
  return Tensor{view.type, std::move(view.shape), std::move(*message.mutable_data())};
}

void CopyToProto(const NamedViews& views, TensorMap& messages) {
  for (const auto& [name, view] : views) messages[name] = CopyToProto(view);
}

void ToProto(NamedTensors tensors, TensorMap& messages) {
  for (auto& [name, tensor] : tensors) messages[name] = ToProto(std::move(tensor));
}

Result<NamedViews> ViewsOf(std::string_view what, const TensorMap& messages,
                           const FindShared& find) {
  NamedViews views;
  for (const auto& [name, message] : messages) {
    RONDO_ASSIGN(views[name], ViewOfNamed(what, name, message, find));
  }
  return views;
}

Result<NamedTensors> TakeTensors(std::string_view what, TensorMap& messages) {
  NamedTensors tensors;
  for (auto& [name, message] : messages) {
    RONDO_ASSIGN(TensorView view, ViewOfNamed(what, name, message, {}));
    tensors[name] = {view.type, std::move(view.shape), std::move(*message.mutable_data())};
  }
  return tensors;
}

}  // namespace rondo
