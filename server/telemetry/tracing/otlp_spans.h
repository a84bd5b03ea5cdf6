// Traced requests as OTLP's messages. docs/tracing.md lists the spans and their attributes.
#pragma once

#include <map>
#include <span>
#include <string>

#include "opentelemetry/trace_service.pb.h"
#include "server/telemetry/tracing/request_record.h"

namespace rondo {

namespace otlp = opentelemetry::proto::collector::trace::v1;

// `resource` has the attributes of the server itself.
void WriteSpans(const std::map<std::string, std::string>& resource,
                std::span<const TracedRequest> requests, otlp::ResourceSpans& to);

}  // namespace rondo
