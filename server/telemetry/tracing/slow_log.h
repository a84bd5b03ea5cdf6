// The log's lines about slow requests.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "server/telemetry/tracing/request_record.h"

namespace rondo {

// Any thread may call it.
class SlowLogLimit {
 public:
  static constexpr int64_t kLines = 10;
  static constexpr std::chrono::seconds kPeriod{10};

  // Absent where the period has had its lines. Otherwise, how many were left out since the last.
  std::optional<int64_t> TakeLine(RequestRecord::Time now);

 private:
  std::mutex mutex_;  // Guards all below.
  RequestRecord::Time period_ends_;
  int64_t lines_ = 0, left_out_ = 0;
};

// `parent` may be null.
std::string DescribeSlowRequest(const RequestRecord& request, const TraceParent* parent,
                                int64_t left_out);

}  // namespace rondo
