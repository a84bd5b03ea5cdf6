// The body of an inference over HTTP: its JSON, a zero byte, and its binary tensors.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "server/rpc/http/json_request.h"
#include "server/rpc/http/json_values.h"

namespace rondo::http {
namespace {

void Expect(bool kept, const char* promise) {
  if (kept) return;
  std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

// Another reader has to agree on what is JSON, but for where the two are meant to differ.
void CompareGrammar(std::string_view text) {
  const auto is_ascii = [](char c) { return static_cast<unsigned char>(c) < 0x80; };
  if (!std::ranges::all_of(text, is_ascii) || text.contains("NaN") || text.contains("Infinity"))
    return;
  JsonReader reader(text);
  const Status ours = reader.Skip().and_then([&] { return reader.ExpectEnd(); });
  if (!ours && ours.error().message.contains("levels of nesting")) return;
  try {
    const nlohmann::json theirs = nlohmann::json::parse(text);
    Expect(ours.has_value(), "sound JSON is read");
    if (theirs.is_string())
      Expect(JsonReader(text).ReadString() == theirs.get<std::string>(), "a string is the same");
  } catch (const nlohmann::json::parse_error&) {
    Expect(!ours, "unsound JSON is refused");
  } catch (const nlohmann::json::out_of_range&) {  // NOLINT(bugprone-empty-catch): past a double.
  }
}

std::string ListOf(std::string_view bytes, DType type) {
  std::string text = "[";
  WriteValues(bytes, type, text);
  return text + "]";
}

void CheckRoundTrip(const Tensor& tensor) {
  const std::string text = ListOf(tensor.bytes, tensor.type);
  Expect(nlohmann::json::accept(text), "what is written is JSON");
  JsonReader reader(text);
  std::string again;
  Expect(ReadValues(reader, tensor.type, again).has_value(), "what is written is read");
  Expect(ListOf(again, tensor.type) == text, "values stay the same");
}

void Try(std::string_view body) {
  const std::string_view json = body.substr(0, body.find('\0'));
  CompareGrammar(json);
  const Result<JsonRequest> request =
      ReadJsonRequest(json, body.substr(std::min(json.size() + 1, body.size())));
  if (!request) {
    const Error& error = request.error();
    return Expect(error.code == Code::kInvalidArgument && !error.message.contains('\n'),
                  "an error is one line, and blames the request");
  }
  for (const JsonInput& input : request->inputs) {
    if (input.shared) continue;
    const Tensor& tensor = input.tensor;
    Expect(CheckSize("x", tensor.type, tensor.shape, tensor.bytes.size()).has_value(),
           "a tensor's bytes fit its shape");
    CheckRoundTrip(tensor);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Try({data, size});
  return 0;
}

}  // namespace rondo::http
