#include "client/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "base/format.h"

namespace rondo::cli {

Progress::Progress(std::optional<double> total, std::string_view unit)
    : total_(total), unit_(unit), terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::Show(double done) {
  constexpr std::chrono::milliseconds kInterval(100);
  constexpr double kBarWidth = 30;
  const auto now = std::chrono::steady_clock::now();
  if (!terminal_ || (shown_ && now - *shown_ < kInterval)) return;
  shown_ = now;
  std::string line = Format("{:.0f} {}", done, unit_);
  if (total_ && *total_ > 0) {
    const double share = std::min(done / *total_, 1.0);
    std::string bar(static_cast<size_t>(share * kBarWidth), '#');
    bar.resize(static_cast<size_t>(kBarWidth), ' ');
    line = Format("[{}] {:3.0f}%  {:.0f} of {:.0f} {}", bar, 100 * share, done, *total_, unit_);
  }
  std::fputs(Format("\r{}\x1b[K", line).c_str(), stderr);
}

void Progress::Clear() {
  if (shown_) std::fputs("\r\x1b[K", stderr);
  shown_.reset();
}

}  // namespace rondo::cli
