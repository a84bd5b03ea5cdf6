#include "server/rpc/http/compression.h"

#include <zlib.h>

#include <memory>
#include <utility>

#include "base/host_memory.h"

namespace rondo::http {
namespace {

// Added to zlib's size of the window.
constexpr int kGzip = 16, kEitherKind = 32;

// Appends a piece at most, and returns what `step` does.
int AppendOutput(z_stream& stream, std::string& to, const auto& step) {
  const size_t before = to.size();
  to.resize(before + kPieceBytes);
  stream.next_out = reinterpret_cast<Bytef*>(&to[before]);
  stream.avail_out = kPieceBytes;
  const int result = step();
  to.erase(to.size() - stream.avail_out);
  return result;
}

void SetInput(z_stream& stream, std::string_view bytes) {
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
  stream.avail_in = bytes.size();
}

struct Deflater {
  ~Deflater() { deflateEnd(&stream); }

  std::string_view Add(std::string_view bytes, int flush) {
    output.clear();
    SetInput(stream, bytes);
    do {
      AppendOutput(stream, output, [&] { return deflate(&stream, flush); });
    } while (stream.avail_out == 0);
    return output;
  }

  z_stream stream{};
  std::string output;
};

Pieces Compressed(Pieces plain, std::unique_ptr<Deflater> deflater) {
  for (const std::string_view piece : plain) co_yield deflater->Add(piece, Z_NO_FLUSH);
  co_yield deflater->Add({}, Z_FINISH);
}

}  // namespace

Result<std::string> Decompress(std::string_view bytes, int64_t limit) {
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + kEitherKind) != Z_OK) return OutOfHostMemory();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> owner(&stream, inflateEnd);
  SetInput(stream, bytes);
  std::string plain;
  int result = Z_OK;
  while (result == Z_OK) {
    result = AppendOutput(stream, plain, [&] { return inflate(&stream, Z_NO_FLUSH); });
    if (std::ssize(plain) <= limit) continue;
    return Fail(Code::kResourceExhausted,
                "the body has more than {} bytes once it is decompressed (--max-message-bytes)",
                limit);
  }
  if (result == Z_STREAM_END && stream.avail_in == 0) return plain;
  return Invalid("the body is not one whole stream of gzip or deflate, as Content-Encoding says");
}

Response CompressedIfAsked(const RequestHead& request, Response response) {
  const std::string_view kind = request.header("accept-encoding");
  if (kind != "gzip" && kind != "deflate") return response;
  auto deflater = std::make_unique<Deflater>();
  const int window = MAX_WBITS + (kind == "gzip" ? kGzip : 0);
  if (deflateInit2(&deflater->stream, Z_BEST_SPEED, Z_DEFLATED, window, /*memLevel=*/8,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return response;
  }
  response.AddHeader("Content-Encoding", kind);
  return {Compressed(std::move(response.body), std::move(deflater)), std::nullopt, response.status,
          response.type, std::move(response.headers)};
}

}  // namespace rondo::http
