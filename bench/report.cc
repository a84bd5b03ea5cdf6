#include "bench/report.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "base/format.h"
#include "base/text.h"
#include "kernels/accuracy.h"

namespace rondo::bench {
namespace {

constexpr std::string_view kColumns =
    "{:<17}{:<6}{:<8}{:>7}{:>6}{:>6}{:>10}{:>10}{:>7}{:>7}  {:<10}{}\n";

}  // namespace

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

const std::pair<const std::string, Timing>& Fastest(const Row& row, bool valid) {
  return *std::ranges::min_element(row.peers, {}, [&](const auto& peer) {
    return std::pair(valid && !peer.second.misses.empty(), peer.second.microseconds);
  });
}

double SpeedUp(const Row& row) {
  return Fastest(row, true).second.microseconds / row.rondo.microseconds;
}

std::string_view Name(Pass pass) { return pass == Pass::kForward ? "forward" : "train"; }

std::string Heading() {
  return Format(kColumns, "cell", "dtype", "pass", "hidden", "batch", "steps", "rondo us",
                "peer us", "ratio", "share", "kernel", "peer");
}

std::string Line(const Row& row, double share) {
  const auto& [spec, batch, steps, ragged, pass, threads] = row.shape;
  const auto& [peer, best] = Fastest(row, true);
  std::string line = Format(kColumns, Name(spec.cell), NameOfPrecision(spec.precision), Name(pass),
                            spec.hidden_size, batch, steps, std::lround(row.rondo.microseconds),
                            std::lround(best.microseconds), Format("{:.2f}", SpeedUp(row)),
                            Format("{:.0f}%", 100 * share), row.kernel, peer);
  if (const auto& [name, fastest] = Fastest(row, false); name != peer) {
    line += Format("  {} takes {:.0f} us, but misses the bounds: {}\n", name, fastest.microseconds,
                   fastest.misses.substr(0, 40));
  }
  return line;
}

std::string Summary(std::span<const Row> rows) {
  std::map<std::string, std::vector<double>> groups;
  for (const Row& row : rows) {
    const StackSpec& spec = row.shape.spec;
    groups[Format("{} {} {} of length {}", Name(spec.cell), NameOfPrecision(spec.precision),
                  Name(row.shape.pass), row.shape.steps)]
        .push_back(SpeedUp(row));
  }
  return Summary(groups);
}

std::string Summary(const std::map<std::string, std::vector<double>>& groups) {
  std::string summary;
  for (const auto& [group, ratios] : groups) {
    double logs = 0;
    for (const double ratio : ratios) logs += std::log(ratio);
    summary += Format("{}: geometric mean {:.2f}, least {:.2f}, over {} shapes\n", group,
                      std::exp(logs / static_cast<double>(ratios.size())), std::ranges::min(ratios),
                      ratios.size());
  }
  return summary;
}

std::string Csv(std::span<const Row> rows) {
  std::string csv =
      "cell,dtype,hidden,batch,steps,layers,directions,ragged,threads,pass,rondo_us,peer_us,peer,"
      "kernel,fastest_peer_us,fastest_peer,invalid_peers,rondo_bytes,peer_bytes";
  if (!rows.empty()) {
    for (const std::string& name : rows[0].extras | std::views::keys) csv += "," + name;
  }
  csv += "\n";
  for (const Row& row : rows) {
    const auto& [spec, batch, steps, ragged, pass, threads] = row.shape;
    const auto& [peer, best] = Fastest(row, true);
    const auto& [any_peer, fastest] = Fastest(row, false);
    std::vector<std::string> invalid;
    for (const auto& [name, timing] : row.peers) {
      if (!timing.misses.empty()) invalid.push_back(name);
    }
    csv += Format("{},{},{},{},{},{},{},{:d},{},{},{:.1f},{:.1f},{},{},{:.1f},{},{},{},{}",
                  Name(spec.cell), NameOfPrecision(spec.precision), spec.hidden_size, batch, steps,
                  spec.layers, spec.directions, ragged, threads, Name(pass), row.rondo.microseconds,
                  best.microseconds, peer, row.kernel, fastest.microseconds, any_peer,
                  Join(invalid, " "), row.rondo.working_bytes, best.working_bytes);
    for (const std::string& value : row.extras | std::views::values) csv += "," + value;
    csv += "\n";
  }
  return csv;
}

}  // namespace rondo::bench
