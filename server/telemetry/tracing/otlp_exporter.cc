#include "server/telemetry/tracing/otlp_exporter.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <string_view>
#include <utility>

#include "base/percent.h"
#include "base/text.h"
#include "base/version.h"
#include "files/file.h"
#include "opentelemetry/trace_service.grpc.pb.h"
#include "server/telemetry/tracing/otlp_spans.h"

namespace rondo {
namespace {

using Pairs = std::map<std::string, std::string>;

constexpr std::chrono::seconds kExportTimeout(10);
constexpr int kLongestReconnectMs = 5000;  // gRPC's own pause grows to two minutes.

// No error shows the text, which may hold a secret.
Result<Pairs> ReadPairs(std::string_view text, std::string_view source) {
  Pairs pairs;
  for (const std::string_view pair : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const size_t equals = pair.find('=');
    const std::string_view key = absl::StripAsciiWhitespace(pair.substr(0, equals));
    if (equals == std::string_view::npos || key.empty())
      return Invalid("{} needs KEY=VALUE, or several with commas", source);
    pairs[std::string(key)] = Unescaped(absl::StripAsciiWhitespace(pair.substr(equals + 1)));
  }
  return pairs;
}

// gRPC would end the process on any other characters.
Result<Pairs> ReadHeaders(std::string_view text) {
  constexpr std::string_view kSource = "--otlp-headers (OTEL_EXPORTER_OTLP_HEADERS)";
  const auto suits_key = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  RONDO_ASSIGN(const Pairs given, ReadPairs(text, kSource));
  Pairs headers;
  for (const auto& [key, value] : given) {
    if (!std::ranges::all_of(key, suits_key) || !std::ranges::all_of(value, absl::ascii_isprint)) {
      return Invalid("{} needs keys of letters, digits and -_. and values of printable ASCII",
                     kSource);
    }
    headers[absl::AsciiStrToLower(key)] = value;
  }
  return headers;
}

Result<Pairs> ReadResource(const OtlpOptions& options) {
  RONDO_ASSIGN(Pairs resource,
               ReadPairs(options.attributes, "--trace-attributes (OTEL_RESOURCE_ATTRIBUTES)"));
  if (!options.service_name.empty()) resource["service.name"] = options.service_name;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  resource.insert({{"service.name", "rondo"},
                   {"service.version", std::string(kVersion)},
                   {"host.name", host.data()}});
  return resource;
}

bool IsAuthority(std::string_view text) {
  const size_t host_end = text.starts_with('[') ? text.find(']') + 1 : text.find(':');
  const std::string_view port = text.substr(std::min(host_end, text.size()));
  const bool sound_port =
      port.empty() || (port.size() > 1 && port[0] == ':' &&
                       std::ranges::all_of(port.substr(1), absl::ascii_isdigit));
  return !text.empty() && host_end > 0 && sound_port &&
         text.find_first_of("/?#@ ") == std::string_view::npos;
}

Result<std::shared_ptr<grpc::Channel>> OpenChannel(const OtlpOptions& options) {
  std::string_view address = absl::StripSuffix(options.endpoint, "/");
  const bool tls = absl::ConsumePrefix(&address, "https://");
  if (!tls) absl::ConsumePrefix(&address, "http://");
  const bool has_port = address.contains(':') && !address.ends_with(']');
  if (!IsAuthority(address) || !(tls || has_port)) {
    return Invalid(
        "--otlp-endpoint (OTEL_EXPORTER_OTLP_ENDPOINT) needs a collector's port for gRPC, with no "
        "path, such as http://localhost:4317 or https://[2001:db8::1]:4317");
  }
  grpc::SslCredentialsOptions trust;
  if (tls && !options.authority.empty()) {
    RONDO_ASSIGN(trust.pem_root_certs, ReadFile(options.authority));
  }
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kLongestReconnectMs);
  return grpc::CreateCustomChannel(
      Format("dns:///{}", address),
      tls ? grpc::SslCredentials(trust) : grpc::InsecureChannelCredentials(), arguments);
}

struct Exporter {
  Result<int64_t> operator()(std::span<const TracedRequest> requests,
                             const std::stop_token& cancel) const {
    google::protobuf::Arena arena;
    auto* request = google::protobuf::Arena::Create<otlp::ExportRequest>(&arena);
    WriteSpans(resource, requests, *request->add_resource_spans());
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kExportTimeout);
    for (const auto& [key, value] : headers) context.AddMetadata(key, value);
    const std::stop_callback cancelling(cancel, [&] { context.TryCancel(); });
    otlp::ExportResponse response;
    const grpc::Status status = stub->Export(&context, *request, &response);
    if (status.ok()) return response.partial_success().rejected_spans();
    return Fail(static_cast<Code>(status.error_code()),
                "cannot export spans to {}, which needs to take OTLP over gRPC (--otlp-endpoint): "
                "{:.300}",
                Quoted(endpoint), status.error_message());
  }

  std::string endpoint;
  Pairs headers, resource;
  std::shared_ptr<otlp::TraceService::Stub> stub;
};

}  // namespace

Result<ExportSpans> MakeOtlpExporter(const OtlpOptions& options) {
  if (options.endpoint.empty()) return nullptr;
  RONDO_ASSIGN(Pairs headers, ReadHeaders(options.headers));
  RONDO_ASSIGN(Pairs resource, ReadResource(options));
  RONDO_ASSIGN(const auto channel, OpenChannel(options));
  return Exporter{options.endpoint, std::move(headers), std::move(resource),
                  otlp::TraceService::NewStub(channel)};
}

}  // namespace rondo
