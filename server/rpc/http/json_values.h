// A tensor's values from and to JSON.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "base/dtype.h"
#include "server/rpc/http/json_reader.h"

namespace rondo::http {

// Absent unless all of the text is one that fits the type.
template <typename T>
std::optional<T> ParseNumber(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

// Appends the bytes of one value, or of all in a list, however that is nested.
Status ReadValues(JsonReader& reader, DType type, std::string& bytes);

// Appends them with commas in between. JSON has no number that is not finite, so those are the
// strings "NaN", "Infinity" and "-Infinity".
void WriteValues(std::string_view bytes, DType type, std::string& text);

}  // namespace rondo::http
