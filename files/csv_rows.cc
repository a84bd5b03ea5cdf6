#include "files/csv_rows.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <iconv.h>

#include <algorithm>

#include "base/text.h"

namespace rondo {
namespace {

Result<std::string> FromUtf16(std::string_view file) {
  std::string text(2 * file.size(), '\0');
  char* from = const_cast<char*>(file.data());
  char* to = text.data();
  size_t unread = file.size(), room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) return Invalid("its UTF-16 is damaged at byte {}", file.size() - unread);
  text.resize(text.size() - room);
  return text;
}

}  // namespace

Result<std::string> DecodeLines(std::string_view file) {
  std::string decoded;
  if (file.starts_with("\xFF\xFE") || file.starts_with("\xFE\xFF")) {
    RONDO_ASSIGN(decoded, FromUtf16(file));
    file = decoded;
  }
  if (file.contains('\0') || file.starts_with("PK\3\4"))
    return Invalid("it is not text in UTF-8 or UTF-16; save it as CSV, in UTF-8");
  // With a no-break space and a typeset minus sign.
  std::string text = absl::StrReplaceAll(
      WithoutByteOrderMark(file),
      {{"\r\r\n", "\n"}, {"\r\n", "\n"}, {"\r", "\n"}, {"\u00A0", " "}, {"\u2212", "-"}});
  if (!text.ends_with('\n')) text += '\n';
  return text;
}

Result<std::string> CsvRows::NextCell() {
  std::string cell;
  rest_.remove_prefix(rest_.find_first_not_of(' '));
  // Two quotes in a row stand for one.
  for (bool first = true; rest_.starts_with('"'); first = false) {
    const size_t end = rest_.find('"', 1);
    if (end == std::string_view::npos) return Invalid("line {}: a quote is never closed", line_);
    cell += first ? rest_.substr(1, end - 1) : rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
  }
  line_ += std::ranges::count(cell, '\n');
  const size_t end = rest_.find_first_of(std::string{delimiter_, '\n'});
  cell += rest_.substr(0, end);
  rest_.remove_prefix(end);
  absl::StripAsciiWhitespace(&cell);
  return cell;
}

Result<std::optional<CsvRow>> CsvRows::Next() {
  // A spreadsheet's "#N/A" and "#DIV/0!" are bad cells, and "#" and "#1" may begin a row.
  const auto is_comment = [&] {
    const std::string_view first = rest_.substr(0, rest_.find_first_of(",;\t \n"));
    const bool numbers = delimiter_ != ' ' && rest_.size() > first.size() &&
                         rest_[first.size()] == delimiter_ &&
                         first.find_first_not_of("#0123456789") == std::string_view::npos;
    return first.starts_with('#') && !numbers && !first.starts_with("#N/A") &&
           !first.starts_with("###") && !first.ends_with('!') && !first.ends_with('?');
  };
  for (; !rest_.empty() && is_comment(); ++line_) rest_.remove_prefix(rest_.find('\n') + 1);
  if (rest_.empty()) return std::nullopt;
  CsvRow row{.line = line_};
  for (bool more = true; more; rest_.remove_prefix(1)) {
    RONDO_ASSIGN(row.cells.emplace_back(), NextCell());
    more = rest_.front() != '\n';
  }
  ++line_;
  row.has_delimiter = row.cells.size() > 1;
  while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
  return row;
}

}  // namespace rondo
