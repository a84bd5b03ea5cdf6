#include "server/rpc/http/routes.h"

#include <array>
#include <ranges>
#include <utility>
#include <vector>

#include "base/percent.h"
#include "base/text.h"
#include "server/rpc/http/descriptions.h"
#include "server/rpc/http/infer.h"
#include "server/rpc/http/page.h"

namespace rondo::http {
namespace {

template <Result<Response> (*kAnswer)(const Exchange&, std::string_view)>
Status AtOnce(const std::shared_ptr<const Exchange>& exchange, std::string_view body) {
  RONDO_ASSIGN(Response response, kAnswer(*exchange, body));
  exchange->respond(std::move(response));
  return {};
}

Result<Response> Page(const Exchange& exchange, std::string_view /*body*/) {
  return PageFile(exchange.name.empty() ? "index.html" : exchange.name);
}

Result<Response> Nothing(const Exchange& /*exchange*/, std::string_view /*body*/) {
  return Response::Of("{}");
}

Result<Response> EmptyList(const Exchange& /*exchange*/, std::string_view /*body*/) {
  return Response::Of("[]");
}

Result<Response> NoLoading(const Exchange& /*exchange*/, std::string_view /*body*/) {
  return Fail(Code::kUnimplemented,
              "loading and unloading are not supported; the server follows its folder of models");
}

Result<Response> Unsupported(const Exchange& exchange, std::string_view /*body*/) {
  const std::string& target = exchange.head.target;
  return Fail(Code::kUnimplemented, "{} is not supported",
              Quoted(target.substr(0, target.find('?'))));
}

constexpr std::optional<Right> kNoToken;
using enum Right;

// The first that fits is taken. NAME is any one part, and MODEL is NAME[/versions/VERSION].
constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "v2/models/MODEL/infer", kInfer, Infer, Route::Kind::kInference},
    {"GET", "v2/health/live", kNoToken, AtOnce<ServerLive>},
    {"GET", "v2/health/ready", kNoToken, AtOnce<ServerReady>},
    {"GET", "v2", kAny, AtOnce<ServerMetadata>},
    {"GET", "v2/models", kAny, AtOnce<ModelNames>},
    {"GET", "v2/models/stats", kAny, AtOnce<ModelStatistics>},
    {"GET", "v2/models/MODEL", kAny, AtOnce<ModelMetadata>},
    {"GET", "v2/models/MODEL/ready", kAny, AtOnce<ModelReady>},
    {"GET", "v2/models/MODEL/config", kAny, AtOnce<ModelConfig>},
    {"GET", "v2/models/MODEL/stats", kAny, AtOnce<ModelStatistics>},
    {"POST", "v2/repository/index", kAny, AtOnce<RepositoryIndex>},
    {"GET", "v2/systemsharedmemory/status", kInfer, AtOnce<RegionStatus>},
    {"GET", "v2/systemsharedmemory/region/NAME/status", kInfer, AtOnce<RegionStatus>},
    {"POST", "v2/systemsharedmemory/region/NAME/register", kInfer, AtOnce<RegisterRegion>},
    {"POST", "v2/systemsharedmemory/unregister", kInfer, AtOnce<UnregisterRegion>},
    {"POST", "v2/systemsharedmemory/region/NAME/unregister", kInfer, AtOnce<UnregisterRegion>},
    // There are no such regions. Clients call these when they clear all of theirs.
    {"GET", "v2/cudasharedmemory/status", kInfer, AtOnce<EmptyList>},
    {"POST", "v2/cudasharedmemory/unregister", kInfer, AtOnce<Nothing>},
    {"POST", "v2/cudasharedmemory/region/NAME/register", kNoToken, AtOnce<Unsupported>},
    {"POST", "v2/repository/models/NAME/load", kNoToken, AtOnce<NoLoading>},
    {"POST", "v2/repository/models/NAME/unload", kNoToken, AtOnce<NoLoading>},
    {"GET", "v1/models", kAny, AtOnce<ListModels>},
    {"GET", "v1/latency", kAny, AtOnce<ListLatencies>},
    {"GET", "v1/models/MODEL/stream", kInfer, nullptr, Route::Kind::kWebSocket},
    {"GET", "", kNoToken, AtOnce<Page>},
    {"GET", "NAME", kNoToken, AtOnce<Page>},
});

std::optional<Match> Fit(const Route& route, std::span<const std::string> parts) {
  Match match{&route};
  for (const auto range : std::views::split(route.pattern, '/')) {
    const std::string_view wanted(range);
    const bool is_name = wanted == "NAME" || wanted == "MODEL";
    if (parts.empty() || parts[0].empty() || (!is_name && parts[0] != wanted)) return std::nullopt;
    if (is_name) match.name = parts[0];
    parts = parts.subspan(1);
    if (wanted != "MODEL" || parts.size() < 2 || parts[0] != "versions") continue;
    match.version = parts[1];
    parts = parts.subspan(2);
  }
  return parts.empty() ? std::optional(std::move(match)) : std::nullopt;
}

}  // namespace

Result<Match> FindRoute(const RequestHead& request) {
  const std::string_view path =
      std::string_view(request.target).substr(0, request.target.find('?'));
  std::optional<Match> other;
  if (path.starts_with('/')) {
    std::vector<std::string> parts;
    for (const auto part : std::views::split(path.substr(1), '/'))
      parts.push_back(Unescaped(std::string_view(part)));
    if (!parts.empty() && parts.back().empty()) parts.pop_back();
    const std::string_view method =
        request.method == "HEAD" ? "GET" : std::string_view(request.method);
    for (const Route& route : kRoutes) {
      std::optional<Match> match = Fit(route, parts);
      if (match && route.method == method) return *std::move(match);
      if (!other) other = std::move(match);
    }
  }
  if (other) return *std::move(other);
  return Fail(Code::kNotFound, "there is nothing at {}; inference is at /v2/models/NAME/infer",
              Quoted(path));
}

}  // namespace rondo::http
