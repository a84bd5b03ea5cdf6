#include <unistd.h>

#include <print>

#include "client/cli/commands.h"

namespace rondo::cli {
namespace {

void PrintRow(std::string_view label, const load::Histogram& values, double scale) {
  std::print("{:<12}", label);
  for (const double share : {0.5, 0.9, 0.99, 0.999, 1.0}) {
    std::print("{:>10.{}f}", values.Quantile(share) * scale, scale > 1 ? 3 : 0);
  }
  std::println("");
}

}  // namespace

Status Bench(const Client& client, const load::Load& load) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto progress = [&](const load::Report& so_far) {
    std::print(stderr, "{:4.0f} s: {} of {} answered, {} failed, p99 {:.3f} ms{}",
               so_far.elapsed.count(), so_far.latency.count(), so_far.due, so_far.failed,
               so_far.latency.Quantile(0.99) * 1e3, terminal ? "\x1b[K\r" : "\n");
  };
  RONDO_ASSIGN(const load::Report report, load::Run(client, load, {.each_second = progress}));
  if (terminal) std::print(stderr, "\x1b[K");

  const double seconds = std::max(report.elapsed, load.duration).count();
  std::println("{} sequences, {} to a call, {} steps each every {:g} ms, on {} by {}",
               load.sequences, std::min(load.batch, load.sequences), load.steps,
               load.interval.count() * 1e3, report.last.device(), report.last.kernel());
  std::println("{} of {} messages answered, {:.0f} steps/s, {} resumptions", report.latency.count(),
               report.due, static_cast<double>(report.steps) / seconds, report.resumptions);
  std::println("{:<12}{:>10}{:>10}{:>10}{:>10}{:>10}", "", "p50", "p90", "p99", "p99.9", "max");
  PrintRow("latency ms", report.latency, 1e3);
  PrintRow("queue ms", report.queue, 1e3);
  PrintRow("compute ms", report.compute, 1e3);
  PrintRow("batch size", report.batch_size, 1);
  if (report.first_error) {
    return Fail(report.first_error->code, "{} messages failed, the first with: {}", report.failed,
                report.first_error->message);
  }
  if (report.sent == report.due) return {};
  return Fail(Code::kResourceExhausted,
              "the load fell behind, and {} messages were never sent (--grace-seconds)",
              report.due - report.sent);
}

}  // namespace rondo::cli
