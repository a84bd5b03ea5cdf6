// Tables of numbers, as spreadsheets, pandas and NumPy save them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rondo {

// What is left out is found from the file. Errors name the flags of `rondo` that set these.
struct CsvOptions {
  std::optional<char> delimiter, decimal;
  std::optional<bool> header;
  std::vector<std::string> columns;  // By their names, or their numbers from 1.
  bool integers = false;             // Whether to refuse any other number.
  bool one_column = false;           // Whether the reader expects that.
};

struct Table {
  int64_t rows = 0, columns = 0;
  std::vector<std::string> names;  // Of the columns, where there is a header.
  std::vector<double> values;      // Row after row.
};

// It has a row at least, and every value is finite in f32.
Result<Table> ParseCsv(std::string_view file, const CsvOptions& options);

// In quotes, where it needs them.
std::string CsvCell(std::string_view text);

}  // namespace rondo
