// What a trace or the log tells of one call, or of one message of a stream.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "server/telemetry/tracing/trace_parent.h"

namespace rondo {

// Its times are in order: it arrived, its batch began and ended, and it had its reply.
struct RequestRecord {
  using Time = std::chrono::steady_clock::time_point;
  using Seconds = std::chrono::duration<double>;

  struct Batch {
    Time began, ended;
    Seconds queue_time{}, preparation_time{};  // Parts of the wait for it.
    int64_t model_version = 0;
    int64_t sequences = 0;
    std::string device, kernel;
  };

  std::string method;
  std::string_view transport;  // A constant.
  std::string model;
  std::optional<int64_t> chunks;  // That have run, for a stream's message.
  Time arrived, replied;
  std::optional<Batch> batch;  // Absent where it failed, or needed none.
  std::optional<Error> error;
};

// A request as a part of one trace.
struct TracedRequest {
  // Its own, and those of its wait, its batch and its reply.
  int64_t spans() const { return request->batch ? 4 : 1; }

  TraceParent parent;
  std::shared_ptr<const RequestRecord> request;
};

}  // namespace rondo
