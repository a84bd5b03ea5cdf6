#include "server/rpc/stream_transport.h"

#include <spdlog/spdlog.h>

#include "base/text.h"
#include "server/rpc/calls.h"

namespace rondo {

void StreamTransport::Count(std::string_view model, const StreamReply& reply) {
  Metrics& metrics = server_.metrics;
  if (!reply.accepted) NoteFailure(metrics, model, Method::kStream, reply.accepted.error());
  for (const auto& [id, error] : reply.errors) metrics.RecordSequenceError(model, error.code);
  if (!reply.errors.empty()) {
    const Error& first = reply.errors[0].second;
    spdlog::log(first.code == Code::kInternal ? spdlog::level::err : spdlog::level::debug,
                "{} sequences of {} have an error, the first: {}", reply.errors.size(),
                Quoted(model), first.message);
  }
  Metrics::MessageStats stats{
      {reply.duration.count(), 0, 0}, reply.chunks, reply.opened, reply.imported, reply.forked};
  if (reply.outcome != nullptr) {
    stats.latency.queue = reply.outcome->queue_time.count();
    stats.latency.compute = reply.outcome->compute_time.count();
  }
  metrics.RecordStreamMessage(model, stats);
  // A message waits for its slowest version, and the others are not to bear that time.
  const double outside_jobs = stats.latency.request - stats.latency.queue - stats.latency.compute;
  for (const StreamReply::Part& part : reply.parts) {
    const double queue = part.queue_time.count(), compute = part.compute_time.count();
    metrics.RecordChunksOf(model, part.version, part.chunks,
                           {outside_jobs + queue + compute, queue, compute});
  }
  for (const auto& [version, code] : reply.errors_by_version)
    metrics.RecordSequenceErrorOf(model, version, code);
  // It may have waited behind earlier replies since.
  if (server_.tracer && Wants(server_.tracer, Clock::now() - reply.arrived))
    TraceMessage(model, reply);
}

void StreamTransport::TraceMessage(std::string_view model, const StreamReply& reply) const {
  if (reply.handover) return;
  const Error* error = reply.errors.empty() ? nullptr : &reply.errors[0].second;
  if (!reply.accepted) error = &reply.accepted.error();
  Trace(*server_.tracer,
        {method_, model, reply.arrived, Clock::now() - reply.arrived, reply.outcome, error, parent_,
         reply.traceparents, number_, reply.chunks});
}

void StreamTransport::CountExpiries(std::string_view model, int64_t count) {
  server_.metrics.RecordExpiries(model, count);
}

void StreamTransport::Finish(std::string_view model, const Status& status) {
  // A handover is no failure.
  if (!status && status.error().code != Code::kUnavailable)
    NoteFailure(server_.metrics, model, Method::kStream, status.error());
  End(status);
}

}  // namespace rondo
