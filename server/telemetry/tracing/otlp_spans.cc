#include "server/telemetry/tracing/otlp_spans.h"

#include <utf8_validity.h>

#include <chrono>
#include <string_view>

#include "base/version.h"

namespace rondo {
namespace {

using Time = RequestRecord::Time;

// One string that is not UTF-8 would make the collector refuse the whole batch.
std::string_view ValidPart(std::string_view text) {
  return text.substr(0, utf8_range::SpanStructurallyValid(text));
}

otlp::Attribute::Value& AddAttribute(auto& to, std::string_view key) {
  otlp::Attribute& attribute = *to.add_attributes();
  attribute.set_key(ValidPart(key));
  return *attribute.mutable_value();
}

void AddText(auto& to, std::string_view key, std::string_view text) {
  AddAttribute(to, key).set_string_value(ValidPart(text));
}

std::string BytesOf(uint64_t id) {
  std::string bytes;
  for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(id >> shift);
  return bytes;
}

class SpanWriter {
 public:
  explicit SpanWriter(otlp::ScopeSpans& to) : to_(to) {}

  void Write(const TraceParent& parent, const RequestRecord& request) {
    otlp::Span& own = Add(request.method, request.arrived, request.replied);
    own.set_kind(otlp::Span::KIND_SERVER);
    own.set_trace_id(BytesOf(parent.trace[0]) + BytesOf(parent.trace[1]));
    if (parent.span != 0) own.set_parent_span_id(BytesOf(parent.span));
    AddText(own, "rondo.transport", request.transport);
    AddText(own, "rondo.model", request.model);
    if (request.chunks) AddAttribute(own, "rondo.chunks").set_int_value(*request.chunks);
    if (request.error) {
      AddText(own, "error.type", Name(request.error->code));
      own.mutable_status()->set_code(otlp::Span::Status::CODE_ERROR);
      own.mutable_status()->set_message(ValidPart(request.error->message));
    }
    if (request.batch) WriteParts(request, *request.batch, own);
  }

 private:
  void WriteParts(const RequestRecord& request, const RequestRecord::Batch& batch,
                  otlp::Span& own) {
    AddAttribute(own, "rondo.model_version").set_int_value(batch.model_version);
    otlp::Span& wait = AddChild(own, "wait", request.arrived, batch.began);
    AddAttribute(wait, "rondo.queue_seconds").set_double_value(batch.queue_time.count());
    AddAttribute(wait, "rondo.preparation_seconds")
        .set_double_value(batch.preparation_time.count());
    otlp::Span& run = AddChild(own, "batch", batch.began, batch.ended);
    AddText(run, "rondo.device", batch.device);
    AddText(run, "rondo.kernel", batch.kernel);
    AddAttribute(run, "rondo.batch_size").set_int_value(batch.sequences);
    AddChild(own, "reply", batch.ended, request.replied);
  }

  otlp::Span& Add(std::string_view name, Time start, Time end) {
    otlp::Span& span = *to_.add_spans();
    span.set_span_id(BytesOf(RandomId()));
    span.set_name(name);
    span.set_start_time_unix_nano(UnixNanoseconds(start));
    span.set_end_time_unix_nano(UnixNanoseconds(end));
    return span;
  }

  otlp::Span& AddChild(const otlp::Span& parent, std::string_view name, Time start, Time end) {
    otlp::Span& span = Add(name, start, end);
    span.set_kind(otlp::Span::KIND_INTERNAL);
    span.set_trace_id(parent.trace_id());
    span.set_parent_span_id(parent.span_id());
    return span;
  }

  uint64_t UnixNanoseconds(Time time) const { return (time.time_since_epoch() + offset_).count(); }

  // The thread may pause between two clocks' readings, so this takes the closest of a few.
  static std::chrono::nanoseconds ClockOffset() {
    auto offset = std::chrono::nanoseconds::max();
    for (int reading = 0; reading < 3; ++reading) {
      const Time steady = std::chrono::steady_clock::now();
      offset = std::min(
          offset, std::chrono::system_clock::now().time_since_epoch() - steady.time_since_epoch());
    }
    return offset;
  }

  otlp::ScopeSpans& to_;
  const std::chrono::nanoseconds offset_ = ClockOffset();
};

}  // namespace

void WriteSpans(const std::map<std::string, std::string>& resource,
                std::span<const TracedRequest> requests, otlp::ResourceSpans& to) {
  for (const auto& [key, value] : resource) AddText(*to.mutable_resource(), key, value);
  otlp::ScopeSpans& spans = *to.add_scope_spans();
  spans.mutable_scope()->set_name("rondo");
  spans.mutable_scope()->set_version(kVersion);
  SpanWriter writer(spans);
  for (const TracedRequest& traced : requests) writer.Write(traced.parent, *traced.request);
}

}  // namespace rondo
