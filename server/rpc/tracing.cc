#include "server/rpc/tracing.h"

#include <grpcpp/server_context.h>

#include <atomic>
#include <ranges>
#include <string>
#include <vector>

namespace rondo {
namespace {

// A client can choose the first, and a part of the second.
constexpr size_t kMostModelBytes = 256, kMostErrorBytes = 1024;

RequestRecord RecordOf(const AnsweredRequest& request) {
  RequestRecord record{.method = std::string(request.method.name),
                       .transport = request.method.transport,
                       .model = std::string(request.model.substr(0, kMostModelBytes)),
                       .chunks = request.chunks,
                       .arrived = request.arrived,
                       .replied = Clock::now()};
  if (const Error* error = request.error)
    record.error = {error->code, error->message.substr(0, kMostErrorBytes)};
  // A trainer's step that is repeated has an outcome, and no batch.
  if (const Outcome* outcome = request.outcome; outcome && outcome->began >= request.arrived) {
    record.batch = {.began = outcome->began,
                    .ended = outcome->ended,
                    .queue_time = outcome->queue_time,
                    .preparation_time = outcome->preparation_time,
                    .model_version = outcome->model_version,
                    .sequences = outcome->batch_size,
                    .device = std::string(outcome->device),
                    .kernel = std::string(outcome->kernel)};
  }
  return record;
}

}  // namespace

std::optional<TraceParent> ParentOf(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("traceparent");
  if (found == context.client_metadata().end()) return std::nullopt;
  return TraceParent::Parse({found->second.data(), found->second.size()});
}

uint64_t NewStreamNumber() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void Trace(RequestTracer& tracer, const AnsweredRequest& request) {
  std::vector<TraceParent> parents;
  for (const std::string_view text : request.traceparents) {
    if (const std::optional<TraceParent> own = TraceParent::Parse(text)) parents.push_back(*own);
  }
  if (parents.empty() && request.parent) parents.push_back(*request.parent);
  tracer.Note({parents, request.stream, request.duration, request.error != nullptr},
              [&] { return RecordOf(request); });
}

}  // namespace rondo
