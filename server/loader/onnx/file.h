// Reads an ONNX file, and says what its parts are.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "server/loader/onnx/external_data.h"
#include "server/model/port.h"

namespace rondo::onnx {

// The result holds the external data too, so whatever runs it opens no file.
Result<Model> Parse(std::string_view bytes, const ExternalData& external);

// Whether rondo.save has written it, and so says how it trains.
bool IsSavedModule(const Model& file);

// Calls `visit` with each message of that type in `message`, at any depth, the inner ones first.
Status ForEach(google::protobuf::Message& message, const google::protobuf::Descriptor* type,
               const std::function<Status(google::protobuf::Message&)>& visit);

template <typename Part>
Status ForEach(Model& model, const std::function<Status(Part&)>& visit) {
  return ForEach(model, Part::descriptor(),
                 [&](auto& part) { return visit(static_cast<Part&>(part)); });
}

// Between ONNX's numbers for types and ours.
std::optional<DType> TypeOf(int32_t number);
int32_t NumberOf(DType type);

// As it is declared. `shape` stands in where the file gives none.
Result<Port> PortOf(const Value& value, std::optional<Shape> shape = std::nullopt);

// Null where the node has none of that name.
const Attribute* FindAttribute(const Node& node, std::string_view name);
int64_t IntegerAttribute(const Node& node, std::string_view name, int64_t absent);

bool IsStandard(const Model::OperatorSet& set);
bool IsStandard(const Node& node);
bool IsRecurrent(const Node& node);

}  // namespace rondo::onnx
