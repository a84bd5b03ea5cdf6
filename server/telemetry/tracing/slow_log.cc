#include "server/telemetry/tracing/slow_log.h"

#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

std::string Milliseconds(RequestRecord::Seconds time) {
  return Format("{:.2f} ms", time.count() * 1e3);
}

}  // namespace

std::optional<int64_t> SlowLogLimit::TakeLine(RequestRecord::Time now) {
  const std::scoped_lock lock(mutex_);
  if (now >= period_ends_) {
    period_ends_ = now + kPeriod;
    lines_ = 0;
  }
  if (++lines_ <= kLines) return std::exchange(left_out_, 0);
  ++left_out_;
  return std::nullopt;
}

std::string DescribeSlowRequest(const RequestRecord& request, const TraceParent* parent,
                                int64_t left_out) {
  std::string line =
      Format("slow request: {} over {} for {} took {}", request.method, request.transport,
             Quoted(request.model), Milliseconds(request.replied - request.arrived));
  if (const auto& batch = request.batch) {
    line += Format(
        ": wait {} (queue {}, preparation {}), batch {} (size {}, version {}, {}, {}), reply {}",
        Milliseconds(batch->began - request.arrived), Milliseconds(batch->queue_time),
        Milliseconds(batch->preparation_time), Milliseconds(batch->ended - batch->began),
        batch->sequences, batch->model_version, batch->device, batch->kernel,
        Milliseconds(request.replied - batch->ended));
  }
  if (request.error) line += Format("; it failed with {}", Name(request.error->code));
  if (parent != nullptr) line += "; trace " + parent->TraceText();
  if (left_out > 0) line += Format("; {} more since the last such line", left_out);
  return line;
}

}  // namespace rondo
