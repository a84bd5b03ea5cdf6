// The trials of the Python client, which scripts run.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/serve/trials.h"
#include "files/file.h"

namespace rondo::bench {

Status Trials::Callers() {
  if (!std::filesystem::exists(settings_.silero))
    return Invalid("the callers trial needs Silero VAD's ONNX file; name it with --silero");
  return RunScript("callers.py", {settings_.silero});
}

Status Trials::Bulk() { return RunScript("bulk.py", {}); }

Status Trials::RunScript(std::string_view name, const std::vector<std::string>& own, bool serves) {
  const std::filesystem::path rows = folder_ / "rows.csv";
  std::vector<std::string> command = {settings_.python, settings_.scripts / name,
                                      "--csv=" + rows.string()};
  command.insert(command.end(), own.begin(), own.end());
  if (serves) {
    command.push_back("--programs=" + settings_.server.parent_path().string());
    command.emplace_back("--");
    command.insert(command.end(), settings_.server_flags.begin(), settings_.server_flags.end());
  }
  std::vector<char*> arguments(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index) arguments[index] = command[index].data();
  pid_t id = 0;
  int status = 0;
  if (posix_spawnp(&id, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0)
    return Fail(Code::kNotFound, "cannot run {}; name a Python with --python", command[0]);
  if (waitpid(id, &status, 0) != id || status != 0)
    return Fail(Code::kInternal, "{} has failed", command[1]);
  RONDO_ASSIGN(const std::string csv, ReadFile(rows));
  csv_ += csv.substr(csv.find('\n') + 1);
  return {};
}

}  // namespace rondo::bench
