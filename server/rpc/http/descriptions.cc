#include "server/rpc/http/descriptions.h"

#include <google/protobuf/util/json_util.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "server/rpc/calls.h"
#include "server/rpc/http/json_request.h"
#include "server/rpc/inference/descriptions.h"
#include "server/rpc/inference/shared_memory.h"
#include "server/rpc/model_info.h"

namespace rondo::http {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::json;

Json JsonOf(const Message& message);

// `index` is for a repeated field.
Json JsonOf(const Message& of, const FieldDescriptor* field, int index = 0) {
  const google::protobuf::Reflection& in = *of.GetReflection();
  const bool many = field->is_repeated();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT64:
      return many ? in.GetRepeatedInt64(of, field, index) : in.GetInt64(of, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return many ? in.GetRepeatedUInt64(of, field, index) : in.GetUInt64(of, field);
    case FieldDescriptor::CPPTYPE_STRING:
      return many ? in.GetRepeatedString(of, field, index) : in.GetString(of, field);
    case FieldDescriptor::CPPTYPE_ENUM:
      return std::string(
          (many ? in.GetRepeatedEnum(of, field, index) : in.GetEnum(of, field))->name());
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return JsonOf(many ? in.GetRepeatedMessage(of, field, index) : in.GetMessage(of, field));
    default:
      return nullptr;  // No description has another type.
  }
}

// Unlike Protobuf's JSON form, the protocol's has every integer as a number.
Json JsonOf(const Message& message) {
  const google::protobuf::Reflection& in = *message.GetReflection();
  Json object = Json::object();
  for (int place = 0; place < message.GetDescriptor()->field_count(); ++place) {
    const FieldDescriptor* field = message.GetDescriptor()->field(place);
    const std::string name(field->name());
    if (field->is_repeated()) {
      Json& list = object[name] = Json::array();
      for (int index = 0; index < in.FieldSize(message, field); ++index)
        list.push_back(JsonOf(message, field, index));
    } else if (!field->has_presence() || in.HasField(message, field)) {
      object[name] = JsonOf(message, field);
    }
  }
  return object;
}

Response Send(const Json& json, int status = 200) {
  return Response::Of(json.dump(-1, ' ', false, Json::error_handler_t::replace), status);
}

template <typename Request, typename Reply>
Result<Json> DescribeModel(const Exchange& exchange) {
  Request request;
  request.set_name(exchange.name);
  request.set_version(exchange.version);
  Reply reply;
  RONDO_TRY(Describe(exchange.server, request, reply));
  return JsonOf(reply);
}

// An empty body has none.
Result<JsonParameters> ReadArguments(std::string_view body) {
  if (body.empty()) return {};
  JsonReader reader(body);
  RONDO_ASSIGN(JsonParameters arguments, ReadParameters(reader));
  RONDO_TRY(reader.ExpectEnd());
  return arguments;
}

template <typename Reply, typename Request>
Result<Reply> AskRegions(const Exchange& exchange, Request request) {
  RONDO_ASSIGN(const LocalClient client,
               AdmitToSharedMemory(exchange.server, exchange.caller, exchange.peer));
  request.set_name(exchange.name);
  Reply reply;
  RONDO_TRY(Answer(*exchange.server.regions, client, request, reply));
  return reply;
}

Json JsonOf(const Metrics::Histogram& histogram) {
  return {{"count", std::reduce(histogram.counts.begin(), histogram.counts.end())},
          {"seconds", histogram.seconds},
          {"counts", histogram.counts}};
}

}  // namespace

Result<Response> ServerLive(const Exchange& /*exchange*/, std::string_view /*body*/) {
  return Send({{"live", true}});
}

Result<Response> ServerReady(const Exchange& exchange, std::string_view /*body*/) {
  const bool ready = exchange.server.serving;
  return Send({{"ready", ready}}, ready ? 200 : 503);
}

Result<Response> ServerMetadata(const Exchange& exchange, std::string_view /*body*/) {
  inference::ServerMetadataResponse reply;
  RONDO_TRY(Describe(exchange.server, inference::ServerMetadataRequest(), reply));
  reply.add_extensions("binary_tensor_data");
  return Send(JsonOf(reply));
}

Result<Response> ModelNames(const Exchange& exchange, std::string_view /*body*/) {
  Json names = Json::array();
  for (const auto& [name, entry] : exchange.server.runtime.catalog()) {
    if (entry.served) names.push_back(name);
  }
  return Send({{"models", names}});
}

Result<Response> ModelReady(const Exchange& exchange, std::string_view /*body*/) {
  const auto found = exchange.server.runtime.Find(exchange.name, exchange.version);
  if (!found && found.error().code == Code::kNotFound) return std::unexpected(found.error());
  const bool ready = found && exchange.server.serving;
  return Send({{"name", exchange.name}, {"ready", ready}}, ready ? 200 : 503);
}

Result<Response> ModelMetadata(const Exchange& exchange, std::string_view /*body*/) {
  using inference::ModelMetadataRequest, inference::ModelMetadataResponse;
  RONDO_ASSIGN(const Json reply,
               (DescribeModel<ModelMetadataRequest, ModelMetadataResponse>(exchange)));
  return Send(reply);
}

// JSON has no default values, so this and the next give the fields that Triton's clients read.
Result<Response> ModelConfig(const Exchange& exchange, std::string_view /*body*/) {
  using inference::ModelConfigRequest, inference::ModelConfigResponse;
  RONDO_ASSIGN(Json reply, (DescribeModel<ModelConfigRequest, ModelConfigResponse>(exchange)));
  reply["config"]["max_batch_size"] = 0;
  return Send(reply["config"]);
}

Result<Response> ModelStatistics(const Exchange& exchange, std::string_view /*body*/) {
  using inference::ModelStatisticsRequest, inference::ModelStatisticsResponse;
  RONDO_ASSIGN(Json reply,
               (DescribeModel<ModelStatisticsRequest, ModelStatisticsResponse>(exchange)));
  for (Json& model : reply["model_stats"]) {
    for (const char* name : {"cache_hit", "cache_miss"})
      model["inference_stats"][name] = JsonOf(inference::StatisticDuration());
  }
  return Send(reply);
}

Result<Response> RepositoryIndex(const Exchange& exchange, std::string_view body) {
  RONDO_ASSIGN(const JsonParameters arguments, ReadArguments(body));
  RONDO_ASSIGN(const auto ready, FlagOf(arguments, "ready"));
  inference::RepositoryIndexRequest request;
  request.set_ready(ready.value_or(false));
  inference::RepositoryIndexResponse reply;
  RONDO_TRY(Describe(exchange.server, request, reply));
  return Send(JsonOf(reply)["models"]);
}

Result<Response> RegionStatus(const Exchange& exchange, std::string_view /*body*/) {
  RONDO_ASSIGN(const auto reply, AskRegions<inference::SystemSharedMemoryStatusResponse>(
                                     exchange, inference::SystemSharedMemoryStatusRequest()));
  Json list = Json::array();
  for (const auto& [name, region] : reply.regions()) list.push_back(JsonOf(region));
  return Send(list);
}

Result<Response> RegisterRegion(const Exchange& exchange, std::string_view body) {
  RONDO_ASSIGN(JsonParameters arguments, ReadArguments(body));
  RONDO_ASSIGN(const auto offset, CountOf(arguments, "offset"));
  RONDO_ASSIGN(const auto size, CountOf(arguments, "byte_size"));
  const std::string* key = std::get_if<std::string>(&arguments["key"]);
  if (key == nullptr || !size) return Invalid(R"(a region needs a "key" and a "byte_size")");
  inference::SystemSharedMemoryRegisterRequest request;
  request.set_key(*key);
  request.set_offset(offset.value_or(0));
  request.set_byte_size(*size);
  RONDO_TRY(AskRegions<inference::SystemSharedMemoryRegisterResponse>(exchange, request));
  return Send(Json::object());
}

Result<Response> UnregisterRegion(const Exchange& exchange, std::string_view /*body*/) {
  RONDO_TRY(AskRegions<inference::SystemSharedMemoryUnregisterResponse>(
      exchange, inference::SystemSharedMemoryUnregisterRequest()));
  return Send(Json::object());
}

Result<Response> ListModels(const Exchange& exchange, std::string_view /*body*/) {
  v1::ListModelsResponse all;
  DescribeModels(exchange.server.runtime, *all.mutable_models());
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_fields_with_no_presence = true;
  std::string json;
  const absl::Status status = google::protobuf::util::MessageToJsonString(all, &json, options);
  if (!status.ok()) return Fail(Code::kInternal, "{}", status.message());
  return Response::Of(std::move(json));
}

Result<Response> ListLatencies(const Exchange& exchange, std::string_view /*body*/) {
  const Metrics& metrics = exchange.server.metrics;
  Json models = Json::array();
  for (const auto& [name, entry] : exchange.server.runtime.catalog()) {
    if (!entry.served) continue;
    models.push_back(
        {{"name", name},
         {"requests", JsonOf(metrics.HistogramOf(name, {Method::kForward, Method::kInfer}))},
         {"chunks", JsonOf(metrics.HistogramOf(name, {Method::kStream}))}});
  }
  return Send({{"bounds", Metrics::Histogram::Bounds()}, {"models", models}});
}

}  // namespace rondo::http
