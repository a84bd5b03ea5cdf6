// The flags of the serving benchmark.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <map>
#include <print>
#include <ranges>

#include "bench/serve/echo.h"
#include "bench/serve/trials.h"
#include "files/file.h"

namespace rondo::bench {
namespace {

namespace fs = std::filesystem;

const std::map<std::string, Status (Trials::*)()>& AllTrials() {
  static const std::map<std::string, Status (Trials::*)()> all = {
      {"steady", &Trials::Steady}, {"capacity", &Trials::Capacity},
      {"step", &Trials::LoneStep}, {"backward", &Trials::BesideBackward},
      {"memory", &Trials::Memory}, {"callers", &Trials::Callers},
      {"bulk", &Trials::Bulk}};
  return all;
}

Status Run(Trials trials, const std::vector<std::string>& names, const std::string& csv) {
  RONDO_TRY(trials.WriteModel());
  for (const std::string& name : names) {
    RONDO_TRY((trials.*AllTrials().at(name))());
    if (!csv.empty()) RONDO_TRY(WriteFile(csv, trials.csv()));
  }
  return {};
}

int Main(int argc, char** argv) {
  CLI::App app("Measures live streams through a real server, over loopback", "bench serve");
  ServeSettings settings{fs::read_symlink("/proc/self/exe").replace_filename("rondo-server")};
  std::vector<std::string> names = {"steady", "capacity", "step", "backward", "memory", "bulk"};
  settings.scripts = settings.server.parent_path().parent_path() / "bench";
  if (const char* data = std::getenv("RONDO_TEST_DATA"))
    settings.silero = fs::path(data) / "corpus/silero_v6.onnx";
  std::string csv;
  int64_t echo_bytes = 0;
  app.add_option("--echo", echo_bytes)->group("");
  app.add_option("--csv", csv, "Write one row for each figure");
  app.add_option("flags", settings.server_flags, "After --, more flags for the server");
  app.option_defaults()->always_capture_default();
  app.add_option("--server-program", settings.server);
  app.add_option("--python", settings.python, "For the trials callers and bulk")->envname("PYTHON");
  app.add_option("--scripts", settings.scripts, "The folder of their scripts");
  app.add_option("--silero", settings.silero, "Silero VAD's ONNX file, for the callers trial");
  app.add_option("--trials", names)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(AllTrials()));
  app.add_option("--precision", settings.precision)->check(CLI::IsMember({"f32", "f16", "bf16"}));
  app.add_option("--hidden", settings.hidden)->check(CLI::Range(1, 4096));
  const CLI::Range count(1, 1'000'000), seconds(1.0, 86400.0);
  app.add_option("--sequences", settings.sequences)->check(count);
  app.add_option("--connections", settings.connections)->check(count);
  app.add_option("--backward-steps", settings.backward_steps)->check(count);
  app.add_option("--seconds", settings.seconds, "Of the steady load")->check(seconds);
  app.add_option("--trial-seconds", settings.trial_seconds, "Of each load in a search")
      ->check(seconds);
  app.add_option("--p99-ms", settings.p99_ms, "Up to which a load counts as held")
      ->check(CLI::Range(0.01, 500.0));
  CLI11_PARSE(app, argc, argv);
  if (app.count("--trials") == 0 && fs::exists(settings.silero)) names.emplace_back("callers");
  if (echo_bytes > 0) {
    ServeEchoes(echo_bytes);
    return 1;
  }

  std::string folder = fs::temp_directory_path() / "rondo-bench-XXXXXX";
  const Status status = mkdtemp(folder.data()) == nullptr
                            ? Fail(Code::kInternal, "cannot make {}", folder)
                            : Run(Trials(settings, folder), names, csv);
  fs::remove_all(folder);
  if (!status) std::println(stderr, "bench: {}", status.error().message);
  return status ? 0 : 1;
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) { return rondo::bench::Main(argc, argv); }
