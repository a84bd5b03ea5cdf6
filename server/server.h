// A server's life, from its options to its last reply.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "base/result.h"
#include "server/rpc/listener.h"
#include "server/runtime/devices.h"
#include "server/runtime/streams/stream.h"
#include "server/shared_memory/blocks.h"
#include "server/shared_memory/regions.h"
#include "server/telemetry/tracing/otlp_exporter.h"
#include "server/telemetry/tracing/request_tracer.h"

namespace rondo {

struct ServerOptions {
  std::filesystem::path models;
  int64_t max_model_bytes = int64_t{4} << 30;
  int64_t max_resumed_versions = 8;
  Listener::Options listener;
  std::string http_listen;  // Empty for no HTTP.
  std::vector<std::string> http_origins;
  std::string metrics_listen = "localhost:9464";
  DeviceOptions devices;
  CallLimits limits;
  double idle_seconds = StreamOptions().idle_limit.count();
  double poll_seconds = 2;
  int64_t drain_seconds = 25;

  Tapes::Options tapes;
  int64_t max_caller_sequences = 0;

  bool allow_training = false, allow_publishing = false;
  std::filesystem::path checkpoints;
  int64_t max_trainers = 16, max_caller_trainers = 0;

  RequestTracer::Options tracing;
  OtlpOptions otlp;

  Certificates::Files tls;
  std::filesystem::path tokens;

  bool allow_shared_memory = false;
  Regions::Options regions;
  Blocks::Options blocks;  // Their numbers are bounded as those of regions are.
};

// Loads the models, serves until SIGTERM or SIGINT, and drains. No other thread exists yet. It
// ends the process where a device fails for good.
Status RunServer(ServerOptions options);

}  // namespace rondo
