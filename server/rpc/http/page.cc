#include "server/rpc/http/page.h"

#include <map>
#include <string>

#include "base/text.h"

namespace rondo::http {
namespace {

using namespace std::string_view_literals;
using Table = std::map<std::string_view, std::string_view>;

constexpr std::string_view kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data: blob:; media-src 'self' blob:; worker-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'";

std::string_view TypeOf(std::string_view name) {
  static const Table types = {{"html", "text/html; charset=utf-8"},
                              {"js", "text/javascript; charset=utf-8"},
                              {"css", "text/css; charset=utf-8"},
                              {"svg", "image/svg+xml"},
                              {"png", "image/png"}};
  const auto found = types.find(name.substr(name.rfind('.') + 1));
  return found == types.end() ? "application/octet-stream" : found->second;
}

}  // namespace

Result<Response> PageFile(std::string_view name) {
  static const Table files = {
#include "server/rpc/http/page_files.inc"
  };
  const auto found = files.find(name);
  if (found == files.end()) return Fail(Code::kNotFound, "the page has no file {}", Quoted(name));
  Response response = Response::Of(std::string(found->second));
  response.type = TypeOf(name);
  response.AddHeader("Content-Security-Policy", kPolicy);
  return response;
}

}  // namespace rondo::http
