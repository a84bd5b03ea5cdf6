// A line on standard error that shows how far a command is, if that is a terminal.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>

namespace rondo::cli {

// One thread at a time may call it. Its end clears the line.
class Progress {
 public:
  // The unit is a literal, such as "steps".
  Progress(std::optional<double> total, std::string_view unit);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { Clear(); }

  void Show(double done);
  void Clear();

 private:
  const std::optional<double> total_;
  const std::string_view unit_;
  const bool terminal_;
  std::optional<std::chrono::steady_clock::time_point> shown_;
};

}  // namespace rondo::cli
