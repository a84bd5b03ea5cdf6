// The flags of the serving benchmark.
#include <malloc.h>
#include <unistd.h>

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
      {"bulk", &Trials::Bulk},     {"large", &Trials::Large},
      {"voice", &Trials::Voice}};
  return all;
}

// A load's streams keep gigabytes to replay. By default malloc grows a thread's heap by a system
// call for each message, and gives all back between the loads of a search.
void KeepFreedMemory() {
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
}

// In small pages, that memory costs the load more than its messages do. malloc reads this setting
// only at a program's start. The servers do not get it.
void RestartWithLargePages(char** argv) {
  constexpr const char* kName = "GLIBC_TUNABLES";
  constexpr const char* kLargePages = "glibc.malloc.hugetlb=1";
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread yet.
  const char* given = std::getenv(kName);
  if (given == nullptr && setenv(kName, kLargePages, 0) == 0) execv("/proc/self/exe", argv);
  if (given == nullptr || std::string_view(given) == kLargePages) unsetenv(kName);
  // NOLINTEND(concurrency-mt-unsafe)
}

void AddLoads(CLI::App& app, std::vector<LoadKind>& loads) {
  const auto names = kLoadKinds | std::views::transform(&LoadKind::name) |
                     std::ranges::to<std::vector<std::string>>();
  const auto choose = [&loads](const std::vector<std::string>& chosen) {
    for (const std::string& name : chosen)
      loads.push_back(*std::ranges::find(kLoadKinds, name, &LoadKind::name));
  };
  app.add_option_function<std::vector<std::string>>("--loads", choose,
                                                    "Of the trials steady and capacity")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(names));
}

// With no names, it runs the usual trials.
Status Run(const ServeSettings& settings, const fs::path& folder, std::vector<std::string> names,
           const std::string& csv) {
  Trials trials(settings, folder);
  if (names.empty()) {
    names = {"steady", "capacity", "step", "backward", "memory", "bulk"};
    if (fs::exists(settings.silero)) names.emplace_back("callers");
    if (fs::exists(settings.corpus / "gtcrn.onnx") && fs::exists(settings.speech))
      names.emplace_back("voice");
    RONDO_ASSIGN(const bool has_gpu, trials.ServerHasGpu());
    if (has_gpu) names.emplace_back("large");
  }
  for (const std::string& name : names) {
    RONDO_TRY((trials.*AllTrials().at(name))());
    if (!csv.empty()) RONDO_TRY(WriteFile(csv, trials.csv()));
  }
  return {};
}

int Main(int argc, char** argv) {
  CLI::App app("Measures live streams through a real server, over loopback", "bench serve");
  ServeSettings settings{fs::read_symlink("/proc/self/exe").replace_filename("rondo-server")};
  std::vector<std::string> names;
  settings.scripts = settings.server.parent_path().parent_path() / "bench";
  if (const char* data = std::getenv("RONDO_TEST_DATA")) {
    settings.corpus = fs::path(data) / "corpus";
    settings.silero = settings.corpus / "silero_v6.onnx";
    settings.speech = fs::path(data) / "jfk.wav";
  }
  std::string csv;
  bool echo = false;
  app.add_flag("--echo", echo)->group("");
  app.add_option("--csv", csv, "Write one row for each figure");
  app.add_option("flags", settings.server_flags, "After --, more flags for the server");
  app.add_option("--trials", names,
                 "By default all: callers with --silero, voice with --corpus, and large with a GPU")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(AllTrials()));
  AddLoads(app, settings.loads);
  app.add_option("--p99-ms", settings.p99_ms,
                 "Up to which a load is held: 5, 10 for voice, or 25 for large")
      ->check(CLI::Range(0.01, 500.0));
  app.option_defaults()->always_capture_default();
  app.add_option("--server-program", settings.server);
  app.add_option("--python", settings.python, "For the trials callers, bulk and voice")
      ->envname("PYTHON");
  app.add_option("--scripts", settings.scripts, "The folder of their scripts");
  app.add_option("--silero", settings.silero, "Silero VAD's ONNX file, for the callers trial");
  app.add_option("--corpus", settings.corpus,
                 "A folder with gtcrn.onnx and silero_v6.onnx, for the voice trial");
  app.add_option("--speech", settings.speech, "A 16 kHz mono recording, for the same");
  app.add_option("--precision", settings.precision)->check(CLI::IsMember({"f32", "f16", "bf16"}));
  app.add_option("--hidden", settings.hidden)->check(CLI::Range(1, 4096));
  const CLI::Range count(1, 1'000'000), seconds(1.0, 86400.0);
  app.add_option("--sequences", settings.sequences, "Of a steady load, and where a search begins")
      ->check(count);
  app.add_option("--connections", settings.connections)->check(count);
  app.add_option("--backward-steps", settings.backward_steps)->check(count);
  app.add_option("--seconds", settings.seconds, "Of the steady load")->check(seconds);
  app.add_option("--trial-seconds", settings.trial_seconds, "Of each load in a search")
      ->check(seconds);
  app.add_option("--warm-up-seconds", settings.warm_up_seconds, "Before each load")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--growth", settings.growth, "From one load of a search to the next")
      ->check(CLI::Range(1.01, 10.0));
  CLI11_PARSE(app, argc, argv);
  if (echo) {
    ServeEchoes(settings.Small());
    return 1;
  }
  RestartWithLargePages(argv);
  KeepFreedMemory();

  std::string folder = fs::temp_directory_path() / "rondo-bench-XXXXXX";
  const Status status = mkdtemp(folder.data()) == nullptr
                            ? Fail(Code::kInternal, "cannot make {}", folder)
                            : Run(settings, folder, names, csv);
  fs::remove_all(folder);
  if (!status) std::println(stderr, "bench: {}", status.error().message);
  return status ? 0 : 1;
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) { return rondo::bench::Main(argc, argv); }
