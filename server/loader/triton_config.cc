#include "server/loader/triton_config.h"

#include <absl/strings/match.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>

#include <limits>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "triton/config.pb.h"

namespace rondo {
namespace {

namespace io = google::protobuf::io;

struct FirstError : io::ErrorCollector {
  void RecordError(int line, io::ColumnNumber /*column*/, absl::string_view message) override {
    if (text.empty()) text = Format("line {}: {}", line + 1, Quoted(message));
  }

  // Each unknown field comes here. One in the policy, or that resembles it, is a misspelling.
  void RecordWarning(int line, io::ColumnNumber column, absl::string_view message) override {
    if (absl::StrContainsIgnoreCase(message, "version") ||
        absl::StrContainsIgnoreCase(message, "polic")) {
      RecordError(line, column, message);
    }
  }

  std::string text;
};

// The parser skips an unknown list only after a colon, which the format lets a file leave out.
std::string WithColons(std::string_view text, FirstError& error) {
  io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  io::Tokenizer tokens(&stream, &error);
  tokens.set_comment_style(io::Tokenizer::SH_COMMENT_STYLE);
  tokens.set_allow_f_after_float(true);
  std::string spelled;
  for (int line = 0; tokens.Next(); line = tokens.current().line) {
    const io::Tokenizer::Token& token = tokens.current();
    if (token.text == "[" && tokens.previous().type == io::Tokenizer::TYPE_IDENTIFIER)
      spelled += ':';
    spelled.append(token.line - line, '\n').append(" ").append(token.text);
  }
  return spelled;
}

Result<VersionPolicy> Translate(const triton::ModelConfig& message) {
  VersionPolicy policy;
  if (!message.has_version_policy()) return policy;
  const triton::VersionPolicy& given = message.version_policy();
  if (given.has_latest()) {
    policy.count = given.latest().num_versions();
  } else if (given.has_specific()) {
    policy.specific = {given.specific().versions().begin(), given.specific().versions().end()};
    policy.count = std::ssize(policy.specific);
  } else {
    policy.count = std::numeric_limits<int64_t>::max();
  }
  if (policy.count > 0) return policy;
  return Invalid(R"(its version_policy allows no version; set "num_versions" or "versions")");
}

}  // namespace

Result<TritonConfig> ParseTritonConfig(std::string_view text) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(64);
  triton::ModelConfig message;
  if (!parser.ParseFromString(WithColons(WithoutByteOrderMark(text), error), &message) ||
      !error.text.empty()) {
    return Invalid("it does not parse, so its version_policy is unknown; mend {}",
                   error.text.empty() ? "it" : error.text);
  }
  RONDO_ASSIGN(VersionPolicy policy, Translate(message));
  return TritonConfig{std::move(policy), message.default_model_filename()};
}

}  // namespace rondo
