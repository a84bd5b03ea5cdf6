// Cuts the text of a CSV file into cells.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rondo {

// From UTF-8 or, after its byte order mark, UTF-16. Each line then ends in "\n".
Result<std::string> DecodeLines(std::string_view file);

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  // Without their spaces, or any empty ones at the end.
  bool has_delimiter = false;
};

// It passes over lines that begin with "#". The text is DecodeLines', and outlives it.
class CsvRows {
 public:
  // A space stands for any run of them.
  CsvRows(std::string_view text, char delimiter) : rest_(text), delimiter_(delimiter) {}

  // Absent at the end.
  Result<std::optional<CsvRow>> Next();

 private:
  Result<std::string> NextCell();

  std::string_view rest_;
  char delimiter_;
  int64_t line_ = 1;
};

}  // namespace rondo
