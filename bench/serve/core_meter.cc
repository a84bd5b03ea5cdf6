#include "bench/serve/core_meter.h"

#include <unistd.h>

#include <cmath>
#include <sstream>
#include <string>

#include "base/format.h"
#include "files/file.h"

namespace rondo::bench {

double CoreMeter::Read() const {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now() - began_;
  return (CpuSeconds() - used_) / passed.count();
}

double CoreMeter::CpuSeconds() const {
  constexpr int kFieldsBefore = 11;  // Between the program's name and its times.
  const std::string stat = ReadFile(Format("/proc/{}/stat", process_)).value_or("");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBefore; ++field) fields >> skipped;
  double user = 0, system = 0;
  if (!(fields >> user >> system)) return NAN;
  return (user + system) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

}  // namespace rondo::bench
