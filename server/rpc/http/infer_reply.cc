#include "server/rpc/http/infer_reply.h"

#include <utility>

#include "base/tensor.h"
#include "base/text.h"
#include "proto/inference_types.h"
#include "server/rpc/http/json_values.h"

namespace rondo::http {
namespace {

using enum InferReply::Form;

constexpr size_t kValuesInPiece = kPieceBytes / 16;

InferReply::Form FormOf(const InferReply& reply, int index) {
  const auto found = reply.forms.find(reply.message.outputs(index).name());
  return found == reply.forms.end() ? reply.form : found->second;
}

struct Sizes {
  explicit Sizes(const InferReply& reply) {
    for (int index = 0; index < reply.message.outputs_size(); ++index) {
      const bool is_binary = FormOf(reply, index) == kBinary;
      has_binary |= is_binary;
      (is_binary ? binary : in_json) += reply.message.raw_output_contents(index).size();
    }
  }

  bool has_binary = false;
  size_t binary = 0, in_json = 0;  // The tensors' own bytes.
};

Pieces Json(const InferReply& reply) {
  const inference::ModelInferResponse& message = reply.message;
  std::string text = Format(R"({{"model_name":{},"model_version":{},"id":{},"outputs":[)",
                            JsonString(message.model_name()), JsonString(message.model_version()),
                            JsonString(message.id()));
  for (int index = 0; index < message.outputs_size(); ++index) {
    const auto& output = message.outputs(index);
    const Shape shape(output.shape().begin(), output.shape().end());
    const DType type = ParseInferenceType(output.datatype()).value_or(DType::kU8);
    text += Format(R"({}{{"name":{},"datatype":"{}","shape":{})", index > 0 ? "," : "",
                   JsonString(output.name()), output.datatype(), ShapeText(shape));
    const InferReply::Form form = FormOf(reply, index);
    const std::string_view bytes = message.raw_output_contents(index);
    if (form == kBinary) text += Format(R"(,"parameters":{{"binary_data_size":{}}})", bytes.size());
    if (form != kJson) {
      text += "}";
      continue;
    }
    text += R"(,"data":[)";
    const size_t step = kValuesInPiece * SizeOf(type);
    for (size_t at = 0; at < bytes.size(); at += step) {
      if (at > 0) {
        co_yield text;
        text = ",";
      }
      WriteValues(bytes.substr(at, step), type, text);
    }
    text += "]}";
  }
  text += "]}";
  co_yield text;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a coroutine has to own it.
Pieces Body(std::shared_ptr<const InferReply> reply) {
  for (const std::string_view piece : Json(*reply)) co_yield piece;
  for (int index = 0; index < reply->message.outputs_size(); ++index) {
    if (FormOf(*reply, index) != kBinary) continue;
    const std::string_view bytes = reply->message.raw_output_contents(index);
    for (size_t at = 0; at < bytes.size(); at += kPieceBytes)
      co_yield bytes.substr(at, kPieceBytes);
  }
}

}  // namespace

Response ResponseOf(std::shared_ptr<const InferReply> reply) {
  const Sizes sizes(*reply);
  if (!sizes.has_binary) return {Body(std::move(reply))};
  size_t json_size = 0;
  for (const std::string_view piece : Json(*reply)) json_size += piece.size();
  Response response{.body = Body(std::move(reply)),
                    .size = json_size + sizes.binary,
                    .type = "application/octet-stream"};
  response.AddHeader("Inference-Header-Content-Length", std::to_string(json_size));
  return response;
}

bool IsSlowToBegin(const InferReply& reply) {
  const Sizes sizes(reply);
  return sizes.has_binary && sizes.in_json > kValuesInPiece;
}

}  // namespace rondo::http
