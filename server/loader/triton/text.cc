#include "server/loader/triton/text.h"

#include <absl/strings/match.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>

#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

namespace io = google::protobuf::io;

// The parser's message may quote a token of any length.
std::string AtLine(int line, std::string_view message) {
  constexpr size_t kMostBytes = 200;
  return Format("line {}: {}", line + 1, JsonString(message.substr(0, kMostBytes)));
}

struct Collector : io::ErrorCollector {
  void RecordError(int line, io::ColumnNumber /*column*/, absl::string_view message) override {
    if (faults.error.empty()) faults.error = AtLine(line, message);
  }

  // Each unknown field comes here.
  void RecordWarning(int line, io::ColumnNumber /*column*/, absl::string_view message) override {
    if (!absl::StrContains(message, "\"triton.Unread\""))
      faults.unknown.push_back(AtLine(line, message));
  }

  TextFaults faults;
};

// The parser skips an unknown list only after a colon, which the format lets a file leave out.
std::string WithColons(std::string_view text, Collector& collector) {
  io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  io::Tokenizer tokens(&stream, &collector);
  tokens.set_comment_style(io::Tokenizer::SH_COMMENT_STYLE);
  tokens.set_allow_f_after_float(true);
  std::string spelled;
  for (int line = 0; tokens.Next(); line = tokens.current().line) {
    const io::Tokenizer::Token& token = tokens.current();
    if (token.type == io::Tokenizer::TYPE_IDENTIFIER) collector.faults.words.push_back(token.text);
    if (token.text == "[" && tokens.previous().type == io::Tokenizer::TYPE_IDENTIFIER)
      spelled += ':';
    spelled.append(token.line - line, '\n').append(" ").append(token.text);
  }
  return spelled;
}

}  // namespace

TextFaults ParseText(std::string_view text, google::protobuf::Message& message) {
  Collector collector;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&collector);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(64);
  if (!parser.ParseFromString(WithColons(WithoutByteOrderMark(text), collector), &message))
    collector.RecordError(0, 0, "it is malformed");
  return std::move(collector.faults);
}

}  // namespace rondo
