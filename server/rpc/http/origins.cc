#include "server/rpc/http/origins.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>

#include <algorithm>

#include "base/text.h"

namespace rondo::http {
namespace {

constexpr std::string_view kAfterScheme = "://";

// HOST, with any port.
std::string_view AuthorityOf(std::string_view origin) {
  const size_t at = origin.find(kAfterScheme);
  return at == std::string_view::npos ? "" : origin.substr(at + kAfterScheme.size());
}

bool NeedsNoDns(std::string_view authority) {
  if (authority.starts_with('[')) return true;
  const std::string host(authority.substr(0, authority.find(':')));
  in_addr address{};
  return host == "localhost" || inet_pton(AF_INET, host.c_str(), &address) == 1;
}

}  // namespace

bool Origins::IsSound(std::string_view origin) {
  const std::string_view authority = AuthorityOf(origin);
  const auto is_plain = [](char c) { return c > ' ' && c <= '~' && (c < 'A' || c > 'Z'); };
  return origin == "*" || (!authority.empty() && std::ranges::all_of(origin, is_plain) &&
                           authority.find_first_of("/*?#@") == std::string_view::npos);
}

Result<std::string> Origins::Admit(const RequestHead& request) const {
  const std::string host = absl::AsciiStrToLower(request.header("host"));
  const std::string_view origin = request.header("origin");
  const bool any = std::ranges::contains(allowed, "*");
  const bool host_is_own = has_tls || has_tokens || host.empty() || NeedsNoDns(host);
  // A page's GET has no Origin. Elsewhere than on loopback, the server has names that it cannot
  // know, such as a Service's.
  if (loopback && !host_is_own && !any && !std::ranges::contains(allowed, host, AuthorityOf)) {
    return Fail(Code::kPermissionDenied,
                "the request is for the host {}; use localhost or the server's IP address, or "
                "allow that name (--http-allow-origin)",
                Quoted(host));
  }
  if (origin.empty()) return "";
  if (std::ranges::contains(allowed, origin)) {
    return Format(
        "Access-Control-Allow-Origin: {}\r\nAccess-Control-Allow-Credentials: true\r\n"
        "Access-Control-Expose-Headers: Inference-Header-Content-Length\r\n",
        origin);
  }
  if (any) return "Access-Control-Allow-Origin: *\r\nAccess-Control-Expose-Headers: *\r\n";
  // Without TLS of its own, the server may be behind a proxy that has it.
  const bool same = origin == "https://" + host || (!has_tls && origin == "http://" + host);
  if (same && host_is_own) return "";
  return Fail(Code::kPermissionDenied, "pages of {} may not call this server (--http-allow-origin)",
              Quoted(origin));
}

}  // namespace rondo::http
