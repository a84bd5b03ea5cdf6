#include "server/rpc/http/json_reader.h"

#include <charconv>
#include <cstdint>
#include <set>

#include "base/text.h"

namespace rondo::http {
namespace {

// The length of the number that the text begins with, or zero.
size_t NumberLength(std::string_view text) {
  size_t at = 0;
  const auto take = [&](char one, char other) {
    const bool found = at < text.size() && (text[at] == one || text[at] == other);
    at += found;
    return found;
  };
  const auto digits = [&] {
    const size_t first = at;
    while (at < text.size() && text[at] >= '0' && text[at] <= '9') ++at;
    return at > first;
  };
  take('-', '-');
  if (!take('0', '0') && !digits()) return 0;
  if (take('.', '.') && !digits()) return 0;
  if (!take('e', 'E')) return at;
  take('+', '-');
  return digits() ? at : 0;
}

void AppendUtf8(char32_t point, std::string& to) {
  if (point < 0x80) return to.push_back(static_cast<char>(point));
  int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  to.push_back(static_cast<char>(0xFF80 >> more | point >> 6 * more));
  while (more-- > 0) to.push_back(static_cast<char>(0x80 | (point >> 6 * more & 0x3F)));
}

}  // namespace

std::unexpected<Error> JsonReader::Expected(std::string_view what) const {
  if (bytes_left() == 0) return Invalid("the JSON ends at byte {}, where it needs {}", at_, what);
  return Invalid("the JSON goes wrong at byte {}, where it needs {}", at_, what);
}

std::unexpected<Error> JsonReader::TooDeep() const {
  return Invalid("the JSON has more than {} levels of nesting at byte {}", kMaxDepth, at_);
}

Result<std::string> JsonReader::ReadKey() {
  RONDO_ASSIGN(std::string key, ReadString());
  if (!Take(':')) return Expected("a colon");
  return key;
}

Status JsonReader::ReadObject(const std::function<Status(const std::string&)>& read) {
  std::set<std::string> keys;
  return ReadItems('{', '}', "an object", [&]() -> Status {
    RONDO_ASSIGN(std::string given, ReadKey());
    const auto [key, is_new] = keys.insert(std::move(given));
    if (!is_new) return Invalid("the JSON has the key {} twice in one object", Quoted(*key));
    if (keys.size() > kMaxKeys)
      return Invalid("the JSON has an object of more than {} keys", kMaxKeys);
    return Peek() == 'n' ? Skip() : read(*key);
  });
}

Result<char32_t> JsonReader::ReadCodeUnit() {
  if (bytes_left() < 6 || text_.substr(at_, 2) != "\\u") return Expected("an escape");
  const std::string_view digits = text_.substr(at_ + 2, 4);
  uint16_t unit = 0;
  if (std::from_chars(digits.begin(), digits.end(), unit, 16).ptr != digits.end())
    return Expected("four hexadecimal digits");
  at_ += 6;
  return unit;
}

Status JsonReader::ReadEscape(std::string& to) {
  constexpr std::string_view kWritten = R"("\/bfnrt)", kMeant = "\"\\/\b\f\n\r\t";
  if (bytes_left() >= 2 && kWritten.contains(text_[at_ + 1])) {
    to += kMeant[kWritten.find(text_[at_ + 1])];
    at_ += 2;
    return {};
  }
  RONDO_ASSIGN(char32_t point, ReadCodeUnit());
  if ((point & 0xF800) == 0xD800) {
    const char32_t low = point < 0xDC00 ? ReadCodeUnit().value_or(0) : 0;
    if ((low & 0xFC00) != 0xDC00) return Expected("a whole pair of surrogates");
    point = 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF));
  }
  AppendUtf8(point, to);
  return {};
}

Result<std::string> JsonReader::ReadString() {
  if (!Take('"')) return Expected("a string");
  std::string text;
  while (at_ < text_.size() && static_cast<unsigned char>(text_[at_]) >= ' ') {
    if (text_[at_] == '\\') {
      RONDO_TRY(ReadEscape(text));
    } else if (const char next = text_[at_++]; next != '"') {
      text += next;
    } else {
      return text;
    }
  }
  return Expected("the rest of a string");
}

Result<std::string_view> JsonReader::ReadWord() {
  Peek();
  const std::string_view rest = text_.substr(at_);
  if (const size_t length = NumberLength(rest)) {
    at_ += length;
    return rest.substr(0, length);
  }
  for (const std::string_view word : {"true", "false", "null", "NaN", "Infinity", "-Infinity"}) {
    if (!rest.starts_with(word)) continue;
    at_ += word.size();
    return word;
  }
  return Expected("a number or a bool");
}

Status JsonReader::Skip() {
  const auto drop = [](auto&&) {};
  const auto skip_member = [&] { return ReadKey().and_then([&](auto&&) { return Skip(); }); };
  switch (Peek()) {
    case '{':
      return ReadItems('{', '}', "an object", skip_member);
    case '[':
      return ReadArray([&] { return Skip(); });
    case '"':
      return ReadString().transform(drop);
    default:
      return ReadWord().transform(drop);
  }
}

Status JsonReader::ExpectEnd() {
  Peek();
  return bytes_left() == 0 ? Status() : Expected("nothing more");
}

}  // namespace rondo::http
