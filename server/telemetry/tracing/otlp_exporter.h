// Sends spans to a collector, by OTLP over gRPC.
#pragma once

#include <filesystem>
#include <string>

#include "server/telemetry/tracing/trace_queue.h"

namespace rondo {

// In the forms of OpenTelemetry's variables.
struct OtlpOptions {
  std::string endpoint;             // HOST:PORT, or a URL of http or https. Empty for no tracing.
  std::filesystem::path authority;  // Of the collector's certificate. Empty for the system's.
  std::string headers;              // KEY=VALUE, or several with commas. Values may have %XX.
  std::string attributes;           // Of the server, in the same form.
  std::string service_name;
};

// Null without an endpoint. It connects on first use, and again after a failure.
Result<ExportSpans> MakeOtlpExporter(const OtlpOptions& options);

}  // namespace rondo
