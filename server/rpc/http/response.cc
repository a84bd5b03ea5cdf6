#include "server/rpc/http/response.h"

#include <array>
#include <ctime>
#include <utility>

#include "base/text.h"
#include "server/rpc/http/channel.h"

namespace rondo::http {
namespace {

// Compression can make very little of much work.
constexpr int kMostPiecesInTurn = 16;

// NOLINTNEXTLINE(performance-unnecessary-value-param): a coroutine has to own it.
Pieces Whole(std::string body) { co_yield body; }

// Of the limits, these are a request's own, so it is of no use to try again.
bool IsTooLarge(const Error& error) {
  return error.message.contains("--max-message-bytes") || error.message.contains("--max-steps") ||
         error.message.contains("--max-batch");
}

int StatusOf(const Error& error) {
  switch (error.code) {
    case Code::kInvalidArgument:
    case Code::kFailedPrecondition:
      return 400;
    case Code::kUnauthenticated:
      return 401;
    case Code::kPermissionDenied:
      return 403;
    case Code::kNotFound:
      return 404;
    case Code::kCancelled:
    case Code::kDeadlineExceeded:
      return 408;
    case Code::kAlreadyExists:
      return 409;
    case Code::kResourceExhausted:
      return IsTooLarge(error) ? 413 : 429;
    case Code::kUnimplemented:
      return 501;
    case Code::kUnavailable:
      return 503;
    case Code::kInternal:
      break;
  }
  return 500;
}

std::string Date() {
  const time_t now = time(nullptr);
  tm parts{};
  std::array<char, 32> text{};
  strftime(text.data(), text.size(), "%a, %d %b %Y %H:%M:%S GMT", gmtime_r(&now, &parts));
  return text.data();
}

}  // namespace

Response Response::Of(std::string body, int status) {
  const size_t size = body.size();
  return {Whole(std::move(body)), size, status};
}

Response Response::Of(const Error& error, std::optional<int> status) {
  Response response =
      Of(Format(R"({{"error":{}}})", JsonString(error.message)), status.value_or(StatusOf(error)));
  if (error.code == Code::kUnauthenticated) response.AddHeader("WWW-Authenticate", "Bearer");
  return response;
}

void Response::AddHeader(std::string_view name, std::string_view value) {
  headers.append(name).append(": ").append(value).append("\r\n");
}

ResponseWriter::ResponseWriter(Response response, const RequestHead& request, bool keep_alive)
    : response_(std::move(response)),
      next_(response_.body.begin()),
      old_version_(request.old_version),
      has_body_(request.method != "HEAD"),
      keep_alive_(keep_alive) {}

std::string ResponseWriter::Head() {
  if (done_) response_.size = bytes_.size();
  chunked_ = !response_.size && !old_version_;
  if (!response_.size && !chunked_) keep_alive_ = false;  // The close ends the body.
  if (response_.size) response_.AddHeader("Content-Length", std::to_string(*response_.size));
  if (chunked_) response_.AddHeader("Transfer-Encoding", "chunked");
  return Format(
      "HTTP/1.1 {} {}\r\nDate: {}\r\nContent-Type: {}\r\nX-Content-Type-Options: nosniff\r\n"
      "Cache-Control: no-store\r\nConnection: {}\r\n{}\r\n",
      response_.status, ReasonOf(response_.status), Date(), response_.type,
      keep_alive_ ? "keep-alive" : "close", response_.headers);
}

std::string_view ResponseWriter::Next() {
  bytes_.clear();
  const auto end = response_.body.end();
  for (int count = 0; next_ != end && count < kMostPiecesInTurn && bytes_.size() < kPieceBytes;
       ++count, ++next_) {
    bytes_ += *next_;
  }
  done_ = next_ == end;
  std::string before = std::exchange(begun_, true) ? "" : Head();
  if (!has_body_) {
    done_ = true;
    return bytes_ = std::move(before);
  }
  if (chunked_ && !bytes_.empty()) {
    before += Format("{:x}\r\n", bytes_.size());
    bytes_ += "\r\n";
  }
  if (chunked_ && done_) bytes_ += "0\r\n\r\n";
  return bytes_.insert(0, before);
}

}  // namespace rondo::http
