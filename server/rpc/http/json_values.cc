#include "server/rpc/http/json_values.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "proto/inference_types.h"

namespace rondo::http {
namespace {

// Floats of 16 bits pass through `float`.
auto VisitType(DType type, const auto& visit) {
  switch (type) {
    case DType::kF64:
      return visit(double{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kI16:
      return visit(int16_t{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kBool:
      return visit(bool{});
    default:
      return visit(float{});
  }
}

template <typename T>
std::optional<T> ParseValue(std::string_view word) {
  if constexpr (std::is_same_v<T, bool>) {
    if (word == "true" || word == "1") return true;
    return word == "false" || word == "0" ? std::optional(false) : std::nullopt;
  } else if constexpr (std::is_integral_v<T>) {
    return ParseNumber<T>(word);
  } else {
    T value = 0;
    const std::errc error = std::from_chars(word.begin(), word.end(), value).ec;
    if (error == std::errc()) return value;
    if (error != std::errc::result_out_of_range) return std::nullopt;
    const double wide = std::strtod(std::string(word).c_str(), nullptr);
    return std::abs(wide) < 1 ? std::optional(static_cast<T>(wide)) : std::nullopt;
  }
}

template <typename T>
bool Append(std::string_view word, DType type, std::string& bytes) {
  const std::optional<T> value = ParseValue<T>(word);
  if (!value) return false;
  if constexpr (std::is_same_v<T, float>) {
    if (type != DType::kF32) {
      std::array<char, 2> narrow{};
      float rounded = 0;
      Convert(&*value, DType::kF32, narrow.data(), type, 1);
      Convert(narrow.data(), type, &rounded, DType::kF32, 1);
      bytes.append(narrow.data(), narrow.size());
      return std::isfinite(rounded) == std::isfinite(*value);
    }
  }
  bytes.append(reinterpret_cast<const char*>(&*value), sizeof(T));
  return true;
}

template <typename T>
Status ReadNested(JsonReader& reader, DType type, std::string& bytes) {
  const char first = reader.Peek();
  if (first == '[') return reader.ReadArray([&] { return ReadNested<T>(reader, type, bytes); });
  const size_t before = bytes.size();
  if (first == '"') {
    RONDO_ASSIGN(const std::string text, reader.ReadString());
    const bool special = text == "NaN" || text == "Infinity" || text == "-Infinity";
    if (special && Append<T>(text, type, bytes)) return {};
  } else {
    RONDO_ASSIGN(const std::string_view word, reader.ReadWord());
    if (Append<T>(word, type, bytes)) return {};
  }
  return Invalid("the value at index {} is {} that {} holds", before / SizeOf(type),
                 first == '"' ? "a string, and not a number" : "not one", InferenceName(type));
}

template <typename T>
void WriteValue(const char* from, DType type, std::string& text) {
  if constexpr (std::is_same_v<T, bool>) {
    text += *from != 0 ? "true" : "false";
  } else {
    T value{};
    Convert(from, type, &value, std::is_same_v<T, float> ? DType::kF32 : type, 1);
    if (std::isfinite(value)) {
      std::array<char, 32> digits;
      text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    } else {
      text += std::isnan(value) ? R"("NaN")" : value > 0 ? R"("Infinity")" : R"("-Infinity")";
    }
  }
}

}  // namespace

Status ReadValues(JsonReader& reader, DType type, std::string& bytes) {
  return VisitType(type, [&]<typename T>(T) { return ReadNested<T>(reader, type, bytes); });
}

void WriteValues(std::string_view bytes, DType type, std::string& text) {
  VisitType(type, [&]<typename T>(T) {
    for (size_t at = 0; at < bytes.size(); at += SizeOf(type)) {
      if (at > 0) text += ',';
      WriteValue<T>(&bytes[at], type, text);
    }
  });
}

}  // namespace rondo::http
