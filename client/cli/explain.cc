#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <print>

#include "base/text.h"
#include "client/cli/commands.h"

namespace rondo::cli {
namespace {

// "input=1,512". A name may hold any character, so the last "=" counts.
Status ParseShape(std::string_view text, v1::TensorInfo& input) {
  const auto malformed = [&] {
    return Invalid("--shape is {}; it needs an input's name and its sizes, as in input=1,512",
                   Quoted(text));
  };
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return malformed();
  input.set_name(text.substr(0, equals));
  for (const std::string_view part :
       absl::StrSplit(text.substr(equals + 1), absl::ByAnyChar("[,x]"), absl::SkipEmpty())) {
    int64_t size = 0;
    if (!absl::SimpleAtoi(part, &size)) return malformed();
    input.add_shape(size);
  }
  return {};
}

}  // namespace

Status Explain(const Client& client, const Question& question) {
  v1::ExplainRequest request;
  request.set_model(question.model);
  request.set_streams(question.streams);
  request.set_device(question.device);
  for (const std::string& shape : question.shapes) {
    RONDO_TRY(ParseShape(shape, *request.add_inputs()));
  }
  RONDO_ASSIGN(const v1::ExplainResponse response, client.Explain(request));
  std::println("{} on {}\n{}", question.model, response.device(),
               absl::StripSuffix(response.text(), "\n"));
  return {};
}

}  // namespace rondo::cli
