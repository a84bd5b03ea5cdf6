#include "server/rpc/http/infer.h"

#include <algorithm>
#include <utility>

#include "base/host_memory.h"
#include "base/text.h"
#include "proto/inference_types.h"
#include "server/rpc/calls.h"
#include "server/rpc/http/compression.h"
#include "server/rpc/http/infer_reply.h"
#include "server/rpc/http/json_request.h"
#include "server/rpc/http/json_values.h"
#include "server/rpc/inference/inference.h"
#include "server/rpc/inference/shared_memory.h"
#include "server/rpc/tracing.h"
#include "server/rpc/wire.h"

namespace rondo::http {
namespace {

// The body is the bytes of a model's only input, whose one open size follows from their number.
Result<JsonRequest> ReadRawRequest(const Exchange& exchange, std::string_view body) {
  RONDO_ASSIGN(const auto version, exchange.server.runtime.Find(exchange.name, exchange.version));
  const std::vector<Port>& ports = version->model->listed_signature().inputs;
  if (ports.size() != 1 || std::ranges::count(ports[0].shape, kAnySize) > 1) {
    return Invalid(
        "a body with no JSON needs a model with one input, which has one open size at most");
  }
  Tensor tensor{ports[0].type, ports[0].shape, std::string(body)};
  if (const auto open = std::ranges::find(tensor.shape, kAnySize); open != tensor.shape.end()) {
    *open = 1;
    *open = std::ssize(body) / std::max<int64_t>(Elements(tensor.shape) * SizeOf(tensor.type), 1);
  }
  JsonRequest request{.parameters = {{"binary_data_output", true}}};
  request.inputs.push_back({ports[0].name, std::move(tensor)});
  return request;
}

Result<JsonRequest> ReadBody(const Exchange& exchange, std::string_view body) {
  std::string plain;
  if (const std::string_view kind = exchange.head.header("content-encoding");
      !kind.empty() && kind != "identity") {
    RONDO_ASSIGN(plain, Decompress(body, exchange.server.limits.message_bytes));
    body = plain;
  }
  if (!HasRoomToRead(std::ssize(body), std::ssize(body))) return OutOfHostMemory();
  const std::string_view stated = exchange.head.header("inference-header-content-length");
  const std::optional<size_t> size = stated.empty() ? body.size() : ParseNumber<size_t>(stated);
  if (!size || *size > body.size()) {
    return Invalid("Inference-Header-Content-Length is {}, and the body has {} bytes",
                   Quoted(stated), body.size());
  }
  if (!stated.empty() && *size == 0) return ReadRawRequest(exchange, body);
  return ReadJsonRequest(body.substr(0, *size), body.substr(*size));
}

void Translate(const JsonParameters& parameters, InferParameters& to) {
  for (const auto& [name, value] : parameters) {
    inference::InferParameter& own = to[name];
    if (const auto* flag = std::get_if<bool>(&value)) own.set_bool_param(*flag);
    if (const auto* number = std::get_if<int64_t>(&value)) own.set_int64_param(*number);
    if (const auto* number = std::get_if<uint64_t>(&value)) own.set_uint64_param(*number);
    if (const auto* number = std::get_if<double>(&value)) own.set_double_param(*number);
    if (const auto* text = std::get_if<std::string>(&value)) own.set_string_param(*text);
  }
}

// It takes the inputs' bytes.
Status Translate(JsonRequest& given, inference::ModelInferRequest& request, InferReply& reply) {
  using enum InferReply::Form;
  request.set_id(given.id);
  Translate(given.parameters, *request.mutable_parameters());
  for (JsonInput& input : given.inputs) {
    auto& own = *request.add_inputs();
    own.set_name(input.name);
    own.set_datatype(InferenceName(input.tensor.type));
    own.mutable_shape()->Assign(input.tensor.shape.begin(), input.tensor.shape.end());
    Translate(input.parameters, *own.mutable_parameters());
    if (!input.shared) request.add_raw_input_contents(std::move(input.tensor.bytes));
  }
  RONDO_ASSIGN(const auto all_binary, FlagOf(given.parameters, "binary_data_output"));
  reply.form = all_binary.value_or(false) ? kBinary : kJson;
  for (const JsonOutput& output : given.outputs) {
    auto& own = *request.add_outputs();
    own.set_name(output.name);
    Translate(output.parameters, *own.mutable_parameters());
    RONDO_ASSIGN(const auto binary, FlagOf(output.parameters, "binary_data"));
    reply.forms[output.name] = output.parameters.contains("shared_memory_region") ? kSharedMemory
                               : binary.value_or(reply.form == kBinary)           ? kBinary
                                                                                  : kJson;
  }
  return {};
}

void TraceRequest(const Exchange& exchange, Clock::time_point began, const Outcome* outcome,
                  const Error* error) {
  const Seconds duration = Clock::now() - began;
  if (!Wants(exchange.server.tracer, duration)) return;
  Trace(*exchange.server.tracer, {{"POST /v2/models/{model}/infer", "http"},
                                  exchange.name,
                                  began,
                                  duration,
                                  outcome,
                                  error,
                                  TraceParent::Parse(exchange.head.header("traceparent"))});
}

void Respond(const Exchange& exchange, std::shared_ptr<const InferReply> reply) {
  exchange.respond(CompressedIfAsked(exchange.head, ResponseOf(std::move(reply))));
}

}  // namespace

Status Infer(const std::shared_ptr<const Exchange>& exchange, std::string_view body) {
  const Clock::time_point began = Clock::now();
  const auto request = std::make_shared<inference::ModelInferRequest>();
  const auto reply = std::make_shared<InferReply>();
  const Status read = Metered([&]() -> Status {
    if (exchange->abandoned()) return Fail(Code::kCancelled, "the client has left");
    RONDO_ASSIGN(JsonRequest given, ReadBody(*exchange, body));
    return Translate(given, *request, *reply);
  });
  if (!read) {
    NoteFailure(exchange->server.metrics, exchange->name, Method::kInfer, read.error());
    TraceRequest(*exchange, began, nullptr, &read.error());
    return read;
  }
  request->set_model_name(exchange->name);
  request->set_model_version(exchange->version);
  const auto done = [exchange, request, reply, began,
                     arrived = Clock::now()](const Result<Outcome>& outcome) {
    TraceRequest(*exchange, began, outcome ? &*outcome : nullptr,
                 outcome ? nullptr : &outcome.error());
    Metrics& metrics = exchange->server.metrics;
    const std::optional<int64_t> version = VersionOf(reply->message);
    if (!outcome) {
      NoteFailure(metrics, exchange->name, Method::kInfer, outcome.error(), version);
      return exchange->respond(Response::Of(outcome.error()));
    }
    NoteReply(metrics, exchange->name, Method::kInfer, arrived, *outcome, version);
    reply->lease = outcome->lease;
    if (!IsSlowToBegin(*reply)) return Respond(*exchange, reply);
    exchange->workers.Post([exchange, reply] { Respond(*exchange, reply); });
  };
  rondo::Infer(exchange->server, exchange->caller, exchange->peer, *request, reply->message,
               exchange->abandoned, done);
  return {};
}

}  // namespace rondo::http
