// Reads JSON value by value, and keeps nothing of what its caller does not take.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace rondo::http {

// It views the text. A copy goes on from the same place. After an error it is of no use.
// Errors reach the log, so they quote no value: it may be a token or a tensor's.
class JsonReader {
 public:
  static constexpr int kMaxDepth = 16;
  static constexpr size_t kMaxKeys = 256;

  explicit JsonReader(std::string_view text) : text_(text) {}

  // The next value's first character, or zero at the end.
  char Peek() {
    while (at_ < text_.size() && IsSpace(text_[at_])) ++at_;
    return at_ < text_.size() ? text_[at_] : '\0';
  }
  size_t bytes_left() const { return text_.size() - at_; }

  // `read` takes each value that is not null. A key may come once.
  Status ReadObject(const std::function<Status(const std::string& key)>& read);
  Status ReadArray(const auto& read) { return ReadItems('[', ']', "a list", read); }
  Result<std::string> ReadString();
  // A number, true, false or null. Or NaN, Infinity or -Infinity, which Python writes.
  Result<std::string_view> ReadWord();
  Status Skip();
  Status ExpectEnd();

 private:
  static bool IsSpace(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

  bool Take(char wanted) {
    const bool found = Peek() == wanted;
    at_ += found;
    return found;
  }

  Status ReadItems(char open, char close, std::string_view name, const auto& read) {
    if (!Take(open)) return Expected(name);
    if (++depth_ > kMaxDepth) return TooDeep();
    if (!Take(close)) {
      do {
        RONDO_TRY(read());
      } while (Take(','));
      if (!Take(close)) return Expected(close == ']' ? "a comma or ]" : "a comma or }");
    }
    --depth_;
    return {};
  }

  Result<std::string> ReadKey();
  Status ReadEscape(std::string& to);
  Result<char32_t> ReadCodeUnit();
  std::unexpected<Error> Expected(std::string_view what) const;
  std::unexpected<Error> TooDeep() const;

  std::string_view text_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace rondo::http
