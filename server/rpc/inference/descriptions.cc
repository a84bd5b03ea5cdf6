#include "server/rpc/inference/descriptions.h"

#include "base/format.h"
#include "base/text.h"
#include "base/version.h"
#include "proto/inference_types.h"
#include "server/rpc/inference/inference.h"
#include "server/rpc/inference/triton_tensors.h"

namespace rondo {
namespace {

const char* PlatformOf(const Model& model) {
  if (model.is_pipeline()) return "rondo_pipeline";
  return model.is_stack() ? "rondo_native" : "onnxruntime_onnx";
}

void WriteMetadata(const Port& port, inference::ModelMetadataResponse::TensorMetadata& message) {
  message.set_name(port.name);
  message.set_datatype(InferenceName(port.type));
  message.mutable_shape()->Assign(port.shape.begin(), port.shape.end());
}

void WriteConfig(const Port& port, auto& message) {
  inference::DataType type = inference::TYPE_INVALID;
  std::ignore = inference::DataType_Parse(Format("TYPE_{}", InferenceName(port.type)), &type);
  message.set_name(port.name);
  message.set_data_type(type);
  message.mutable_dims()->Assign(port.shape.begin(), port.shape.end());
}

void WriteStatistics(const Model& model, const Metrics::Totals& totals,
                     inference::ModelStatistics& message) {
  const auto write = [](inference::StatisticDuration* duration, uint64_t count, double seconds) {
    duration->set_count(count);
    duration->set_ns(static_cast<uint64_t>(seconds * 1e9));
  };
  message.set_name(model.name);
  message.set_version(std::to_string(model.version));
  message.set_inference_count(totals.replies);
  message.set_execution_count(totals.batches);
  inference::InferStatistics& all = *message.mutable_inference_stats();
  write(all.mutable_success(), totals.replies, totals.seconds.request);
  write(all.mutable_fail(), totals.errors, 0);
  write(all.mutable_queue(), totals.replies, totals.seconds.queue);
  write(all.mutable_compute_input(), totals.replies, 0);  // The copies count as computing.
  write(all.mutable_compute_infer(), totals.replies, totals.seconds.compute);
  write(all.mutable_compute_output(), totals.replies, 0);
}

}  // namespace

Status Describe(const ServerContext& server, const inference::ModelReadyRequest& request,
                inference::ModelReadyResponse& response) {
  response.set_ready(server.serving && server.runtime.Find(request.name(), request.version()));
  return {};
}

Status Describe(const ServerContext& server, const inference::ServerMetadataRequest& /*request*/,
                inference::ServerMetadataResponse& response) {
  response.set_name("rondo");
  response.set_version(kVersion);
  for (const char* extension :
       {"sequence", "sequence(string_id)", "model_configuration", "statistics"})
    response.add_extensions(extension);
  if (server.regions != nullptr) response.add_extensions("system_shared_memory");
  return {};
}

Status Describe(const ServerContext& server, const inference::ModelMetadataRequest& request,
                inference::ModelMetadataResponse& response) {
  RONDO_ASSIGN(const auto version, server.runtime.Find(request.name(), request.version()));
  const Model& model = version->model->as_stored();
  response.set_name(version->model->name);
  const std::vector served = server.runtime.EntryOf(version->model->name).versions();
  for (const std::shared_ptr<const Version>& one : served | std::views::reverse)
    response.add_versions(std::to_string(one->model->version));
  response.set_platform(PlatformOf(model));
  for (const Port& port : ListedInputs(model)) WriteMetadata(port, *response.add_inputs());
  for (const Port& port : ListedOutputs(model)) WriteMetadata(port, *response.add_outputs());
  return {};
}

Status Describe(const ServerContext& server, const inference::ModelConfigRequest& request,
                inference::ModelConfigResponse& response) {
  RONDO_ASSIGN(const auto version, server.runtime.Find(request.name(), request.version()));
  const Model& model = version->model->as_stored();
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(version->model->name);
  config.set_platform(PlatformOf(model));
  for (const Port& port : ListedInputs(model)) WriteConfig(port, *config.add_input());
  for (const Port& port : ListedOutputs(model)) WriteConfig(port, *config.add_output());
  if (model.expects_sequences) {
    config.mutable_sequence_batching()->set_max_sequence_idle_microseconds(
        static_cast<uint64_t>(server.sequences.idle_limit().count() * 1e6));
  }
  return {};
}

Status Describe(const ServerContext& server, const inference::ModelStatisticsRequest& request,
                inference::ModelStatisticsResponse& response) {
  if (!request.name().empty()) RONDO_TRY(server.runtime.Find(request.name(), request.version()));
  for (const auto& [name, entry] : server.runtime.catalog()) {
    if (!entry.served || (!request.name().empty() && request.name() != name)) continue;
    for (const std::shared_ptr<const Version>& version : entry.versions() | std::views::reverse) {
      const Model& model = *version->model;
      if (!request.version().empty() && request.version() != std::to_string(model.version))
        continue;
      const auto counted = entry.others.empty() ? std::nullopt : std::optional(model.version);
      WriteStatistics(model, server.metrics.TotalsOf(name, counted), *response.add_model_stats());
    }
  }
  return {};
}

Status Describe(const ServerContext& server, const inference::RepositoryIndexRequest& request,
                inference::RepositoryIndexResponse& response) {
  if (!request.repository_name().empty()) {
    return Fail(Code::kUnimplemented,
                "repository_name is not supported; the server has one folder of models");
  }
  for (const auto& [name, entry] : server.runtime.catalog()) {
    if (request.ready() && !entry.served) continue;
    inference::RepositoryIndexResponse::ModelIndex& index = *response.add_models();
    index.set_name(name);
    if (entry.served) index.set_version(std::to_string(entry.served->model->version));
    index.set_state(entry.served ? "READY" : "UNAVAILABLE");
    index.set_reason(entry.refusal);
    for (const std::shared_ptr<const Version>& other : entry.others)
      (*response.add_models() = index).set_version(std::to_string(other->model->version));
  }
  return {};
}

}  // namespace rondo
