// Tensors to and from their messages.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "base/tensor.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo {

using NamedViews = std::map<std::string, TensorView, std::less<>>;

v1::DataType ToProto(DType type);
v1::Tensor ToProto(Tensor tensor);
v1::Tensor CopyToProto(const TensorView& view);

// Finds the bytes of a tensor that lies in shared memory. Where there is none, that is refused.
using FindShared = std::function<Result<std::string_view>(std::string_view name, DType type,
                                                          const v1::SharedBytes& place)>;

// These check what came from outside. Errors use `name`.
Result<DType> FromProto(std::string_view name, v1::DataType type);
Result<TensorView> ViewOf(std::string_view name, const v1::Tensor& message,
                          const FindShared& find = {});
// For a field that may be absent.
Result<std::optional<TensorView>> ViewIf(bool present, std::string_view name,
                                         const v1::Tensor& message, const FindShared& find = {});
// Leaves the message without its bytes.
Result<Tensor> TakeTensor(std::string_view name, v1::Tensor& message);

// Tensors by a model's own names, which may also be bool, u8, i8 or i16.
using TensorMap = google::protobuf::Map<std::string, v1::Tensor>;

void CopyToProto(const NamedViews& views, TensorMap& messages);
void ToProto(NamedTensors tensors, TensorMap& messages);
// Errors call each a `what`, such as "input".
Result<NamedViews> ViewsOf(std::string_view what, const TensorMap& messages,
                           const FindShared& find = {});
Result<NamedTensors> TakeTensors(std::string_view what, TensorMap& messages);

}  // namespace rondo
