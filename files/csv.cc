#include "files/csv.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <ranges>
#include <span>
#include <utility>

#include "base/text.h"
#include "files/csv_rows.h"

namespace rondo {
namespace {

using Cells = std::vector<std::string>;

// Of the last line, since titles come first.
char GuessDelimiter(std::string_view text) {
  std::string_view last;
  do {
    text = absl::StripTrailingAsciiWhitespace(text);
    last = text.substr(text.rfind('\n') + 1);
    text.remove_suffix(last.size());
  } while (last.starts_with('#'));
  std::string bare;
  bool quoted = false;
  for (const char letter : absl::StripAsciiWhitespace(last)) {
    quoted ^= letter == '"';
    if (!quoted) bare += letter;
  }
  for (const char delimiter : {'\t', ';', '|', ',', ' '}) {
    if (bare.contains(delimiter)) return delimiter;
  }
  return ',';
}

// Whether it is meant as a value, be it a bad or a missing one.
bool IsValue(std::string_view cell) {
  constexpr auto kMissing = std::to_array<std::string_view>(
      {"nan", "na", "n/a", "null", "none", "inf", "infinity", "true", "false", "?"});
  if (cell.empty()) return false;
  const size_t first = cell.find_first_not_of("+-.,($' ");
  if (first == std::string_view::npos) return true;
  return absl::ascii_isdigit(cell[first]) || (cell[first] == '#' && cell.size() > 1) ||
         std::ranges::contains(kMissing, absl::AsciiStrToLower(cell.substr(first)));
}

// Whether they are 0, 1, 2 and so on, which pandas writes for columns with no names.
bool CountsFromZero(std::span<const std::string> cells) {
  for (const auto [index, cell] : std::views::enumerate(cells)) {
    if (cell != std::to_string(index)) return false;
  }
  return !cells.empty();
}

// As in 1,234 and 12.500.
bool MayMarkThousands(std::string_view cell, size_t mark) {
  const size_t first = cell.find_first_not_of("+-");
  return mark > first && mark - first <= 3 && cell[first] != '0' && cell.size() == mark + 4 &&
         std::ranges::all_of(cell.substr(mark + 1), absl::ascii_isdigit);
}

// Reads a file's numbers, which all have one decimal mark.
class Numbers {
 public:
  Numbers(const CsvOptions& options, char delimiter)
      : options_(options),
        usual_mark_(delimiter == ';' ? ',' : '.'),
        mark_(options.decimal),
        sure_(mark_.has_value()) {}

  Result<double> Parse(std::string cell, int64_t line, size_t column) {
    const auto bad = [&, given = cell](std::string_view why) {
      return Invalid("line {}, column {}: {} {}", line, column + 1, Quoted(given), why);
    };
    if (cell.empty())
      return Invalid("line {}, column {} is empty; it needs a number", line, column + 1);
    const size_t at = cell.find_first_of(".,");
    const char mark = at == std::string::npos ? '\0' : std::exchange(cell[at], '.');
    double value = 0;
    const char* first = cell.data() + (cell.starts_with('+') && !cell.starts_with("+-") ? 1 : 0);
    const auto [end, error] = std::from_chars(first, cell.data() + cell.size(), value);
    if (end != cell.data() + cell.size() || error != std::errc()) {
      return bad(
          "is not a plain number; save it with no unit or thousands separator, or leave the column "
          "out with --columns");
    }
    if (!(std::abs(value) <= std::numeric_limits<float>::max()))
      return bad("is not a finite number in f32");
    if (options_.integers && (value != std::trunc(value) || std::abs(value) > 0x1p53))
      return bad("is not a whole number, which the model needs");
    if (mark == '\0') return value;
    if (mark_.value_or(mark) != mark) {
      return bad(Format("has \"{}\", but the decimal mark is \"{}\"; use no thousands separator",
                        mark, mark_.value_or(mark)));
    }
    mark_ = mark;
    sure_ |= mark == usual_mark_ || !MayMarkThousands(cell, at);
    if (!sure_ && doubt_) {
      doubt_ = bad(Format(
          "may have a thousands separator; save it with none, or else give --decimal {}", mark));
    }
    return value;
  }

  // Once all are read.
  Status CheckMark() const { return sure_ ? Status() : doubt_; }

 private:
  const CsvOptions& options_;
  char usual_mark_;
  std::optional<char> mark_;
  bool sure_;
  Status doubt_;
};

struct Beginning {
  Cells header;
  CsvRow first;  // With values.
};

std::unexpected<Error> EmptyRow(int64_t line) {
  return Invalid("line {} is empty, as if a step were missing; fill it or delete it", line);
}

// Of the rows with no values, such as a title, names and units, the first widest is the header.
Result<Beginning> ReadBeginning(CsvRows& rows, const CsvOptions& options) {
  Cells header;
  int64_t last = 0;   // The line of the last of those rows.
  Status one_column;  // What lies between its header and its values may be a bad first value.
  Status gap;         // Between a wider header and its values.
  while (true) {
    RONDO_ASSIGN(std::optional<CsvRow> row, rows.Next());
    if (!row) return Invalid("it has no row of numbers");
    const Cells& cells = row->cells;
    if (cells.empty()) {
      if (!header.empty()) one_column = EmptyRow(row->line);
      if (header.size() > 1 && row->has_delimiter) gap = EmptyRow(row->line);
      continue;
    }
    const bool heads =
        std::ranges::none_of(cells, IsValue) ||
        (header.empty() && cells[0].empty() && CountsFromZero(std::span(cells).subspan(1)));
    if (header.empty() ? options.header.value_or(heads) : heads) {
      one_column = {};
      if (!header.empty() && row->line == last + 1) {
        one_column = Invalid(
            "line {}, column 1: {} is not a number; if it is the header, put an empty line above "
            "it",
            row->line, Quoted(cells[0]));
      }
      if (cells.size() > header.size() || header.size() == 1) {
        header = cells;
        gap = {};
      } else if (cells.size() == 1 && row->has_delimiter) {  // A step's label, and no values.
        gap = EmptyRow(row->line);
      }
      last = row->line;
      continue;
    }
    RONDO_TRY(gap);
    if (header.size() == 1 && cells.size() == 1) RONDO_TRY(one_column);
    if (header.empty() && !options.header && cells.size() > 1 && CountsFromZero(cells)) {
      return Invalid("line {} may be pandas' header or values; give --header or --no-header",
                     row->line);
    }
    return Beginning{std::move(header), *std::move(row)};
  }
}

Result<std::vector<size_t>> ChooseColumns(const Cells& header, size_t width,
                                          const CsvOptions& options) {
  std::vector<size_t> chosen;
  for (const std::string& wanted : options.columns) {
    size_t number = std::ranges::find(header, wanted) - header.begin() + 1;
    if (number <= header.size() && header.size() != width) {
      return Invalid(
          "its header has {} names, and its first row {} cells, so no column is surely {}; name "
          "each column, or choose by number",
          header.size(), width, Quoted(wanted));
    }
    if (number > header.size() &&
        (!absl::SimpleAtoi(wanted, &number) || number < 1 || number > width)) {
      return Invalid("it has no column {}; give numbers from 1 to {}{}{}", Quoted(wanted), width,
                     header.empty() ? "" : ", or names: ",
                     header.empty() ? "" : Abridged(header | std::views::transform(Quoted)));
    }
    chosen.push_back(number - 1);
  }
  if (!chosen.empty()) return chosen;
  // pandas and R write the rows' labels under no name.
  const size_t first = header.size() == width && header[0].empty() ? 1 : 0;
  return std::views::iota(first, width) | std::ranges::to<std::vector>();
}

Result<Table> ParseRows(std::string_view text, char delimiter, const CsvOptions& options) {
  CsvRows rows(text, delimiter);
  RONDO_ASSIGN(Beginning beginning, ReadBeginning(rows, options));
  const Cells& header = beginning.header;
  const size_t width = std::max(header.size(), beginning.first.cells.size());
  RONDO_ASSIGN(const std::vector<size_t> chosen, ChooseColumns(header, width, options));
  Table table{.columns = std::ssize(chosen)};
  for (const size_t column : chosen) {
    if (header.size() == width) table.names.push_back(header[column]);
  }
  Numbers numbers(options, delimiter);
  int64_t gap = 0;  // The line of the first empty row.
  for (std::optional<CsvRow> row = std::move(beginning.first); row;) {
    Cells& cells = row->cells;
    if (cells.empty()) {
      if (gap == 0 && (row->has_delimiter || width == 1)) gap = row->line;
    } else if (gap > 0) {
      return EmptyRow(gap);
    } else if (cells.size() > width) {
      return Invalid("line {}, column {}: the first row has only {} columns", row->line, width + 1,
                     width);
    } else {
      cells.resize(width);
      for (const size_t column : chosen) {
        RONDO_ASSIGN(table.values.emplace_back(), numbers.Parse(cells[column], row->line, column));
      }
      ++table.rows;
    }
    RONDO_ASSIGN(row, rows.Next());
  }
  RONDO_TRY(numbers.CheckMark());
  return table;
}

// One column has no semicolon to show that its commas are decimal marks, but its header shows it.
bool IsOneColumn(std::string_view text, const CsvOptions& options) {
  if (!options.one_column || !options.columns.empty()) return false;
  if (absl::StripTrailingAsciiWhitespace(text).ends_with(',')) return false;
  CsvRows rows(text, ',');
  const Result<Beginning> beginning = ReadBeginning(rows, options);
  return beginning && beginning->header.size() == 1;
}

}  // namespace

Result<Table> ParseCsv(std::string_view file, const CsvOptions& options) {
  RONDO_ASSIGN(std::string text, DecodeLines(file));
  char delimiter = GuessDelimiter(text);
  if (text.starts_with("sep=") && text.find('\n') == 5) {  // For Excel.
    delimiter = text[4];
    text.erase(0, 5);
  } else if (delimiter == ',' && IsOneColumn(text, options)) {
    delimiter = '\t';
  }
  return ParseRows(text, options.delimiter.value_or(delimiter), options);
}

std::string CsvCell(std::string_view text) {
  if (text.find_first_of(",\t\"\r\n") == std::string_view::npos) return std::string(text);
  return '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"';
}

}  // namespace rondo
