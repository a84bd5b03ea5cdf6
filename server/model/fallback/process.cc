#include "server/model/fallback/process.h"

#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/text.h"

namespace rondo::fallback {
namespace {

constexpr std::chrono::seconds kLoadLimit(60);
// Of any message, besides its tensors' bytes.
constexpr int64_t kOverheadBytes = 1 << 20;
// ONNX Runtime holds a file several times over while it loads it.
constexpr int64_t kCopiesOfFile = 6, kCopiesOfInput = 3;
// For its own tables. Its threads' stacks come on top, and are hardly touched.
constexpr int64_t kOwnBytes = int64_t{96} << 20;

std::string ProgramPath() {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error)
      .replace_filename("rondo-onnxruntime");
}

// With `input` as its standard input. It has a group of its own, so that Ctrl-C lets calls finish.
int SpawnWith(int input, std::span<std::string> command, pid_t& id) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t blocked;
  sigemptyset(&blocked);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  const int error =
      posix_spawn(&id, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

Result<std::shared_ptr<Process>> Process::Start(std::string file, const Options& options) {
  auto process = std::make_shared<Process>(std::move(file), options);
  const Message shapes = process->OpenWithRoom();
  if (!shapes) {
    return IsOutOfHostMemory(shapes.error()) ? std::unexpected(shapes.error())
                                             : Invalid("{}", shapes.error().message);
  }
  for (const Tensor& shape : *shapes) process->output_shapes_.push_back(shape.view().ToIntegers());
  return process;
}

int64_t Process::BytesToLoad(int64_t file_bytes) { return kOwnBytes + kCopiesOfFile * file_bytes; }

// Most calls need little, and all that is reserved is kept from other work.
Message Process::WithRoom(int64_t least, const std::function<Message(int64_t bytes)>& attempt) {
  const auto within = [&](int64_t more) -> Message {
    RONDO_ASSIGN(const Reservation room, Reservation::Take(least + more));
    Message answer = attempt(least + more);
    resident_ = Reservation::Force(id_ == 0 ? 0 : ResidentBytes(id_));
    return answer;
  };
  const int64_t first = std::min(options_.memory_bytes, HostMemory::limit() / 16);
  Message answer = within(first);
  if (answer || answer.error().code != Code::kResourceExhausted) return answer;
  const int64_t most = std::min(options_.memory_bytes, (HostMemory::Room() - least) / 8 * 7);
  const bool was_tried = !IsOutOfHostMemory(answer.error());
  if (most > (was_tried ? first : 0)) answer = within(most);
  // With less than its own limit, the want is the server's.
  const bool wanting = !answer && answer.error().message == OutOfMemory().error().message &&
                       std::max(most, was_tried ? first : 0) < options_.memory_bytes;
  return wanting ? OutOfHostMemory() : std::move(answer);
}

Message Process::OpenWithRoom() {
  return WithRoom(BytesToLoad(std::ssize(file_)), [&](int64_t bytes) { return Open(bytes); });
}

void Process::Allow(int64_t bytes) const {
  int64_t pages = 0;
  std::ifstream(Format("/proc/{}/statm", id_)) >> pages;
  rlimit limit{};
  prlimit(id_, RLIMIT_AS, nullptr, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, pages * sysconf(_SC_PAGESIZE) + bytes);
  if (pages > 0) prlimit(id_, RLIMIT_AS, &limit, nullptr);
}

Status Process::Spawn(int64_t bytes) {
  std::array command = {ProgramPath(), std::to_string(bytes), std::to_string(options_.threads)};
  std::array<int, 2> ends{};
  int error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 ? 0 : errno;
  if (error == 0) {
    socket_ = ends[0];
    error = SpawnWith(ends[1], command, id_);
    close(ends[1]);
  }
  if (error == 0) return {};
  id_ = 0;
  Stop();
  return Fail(Code::kFailedPrecondition, "cannot start {}, which belongs beside the server: {}",
              JsonString(command[0]), std::generic_category().message(error));
}

Message Process::Open(int64_t bytes) {
  RONDO_TRY(Spawn(bytes));
  const auto deadline = std::chrono::steady_clock::now() + kLoadLimit;
  const auto is_late = [&] { return std::chrono::steady_clock::now() > deadline; };
  const Channel channel(socket_, is_late);
  const TensorView file{DType::kU8, {std::ssize(file_)}, file_};
  Result<Message> answer =
      channel.Send({&file, 1}).and_then([&] { return channel.Receive(kOverheadBytes); });
  if (!answer && is_late()) {
    return Lose({Code::kDeadlineExceeded,
                 Format("ONNX Runtime has not loaded the file in {} s", kLoadLimit.count())});
  }
  if (!answer) return Lose(answer.error());
  if (!*answer) Stop();
  return *std::move(answer);
}

Status Process::Hand(std::span<const TensorView> inputs, int64_t bytes,
                     const std::function<bool()>& abandoned) const {
  Allow(bytes);
  const Channel channel(socket_, abandoned);
  RONDO_TRY(channel.Send(inputs));
  RONDO_TRY(channel.Receive(kOverheadBytes));
  return {};
}

Message Process::Run(std::span<const TensorView> inputs, int64_t most_bytes,
                     const std::function<bool()>& abandoned) {
  const std::scoped_lock lock(mutex_);
  int64_t least = kOverheadBytes;
  for (const TensorView& input : inputs) least += kCopiesOfInput * std::ssize(input.bytes);
  try {
    return WithRoom(least,
                    [&](int64_t bytes) { return Attempt(inputs, bytes, most_bytes, abandoned); });
  } catch (const std::bad_alloc&) {
    Stop();  // Or the next call would read the rest of this one's messages.
    throw;
  }
}

Message Process::Attempt(std::span<const TensorView> inputs, int64_t bytes, int64_t most_bytes,
                         const std::function<bool()>& abandoned) {
  const auto cancelled = Fail(Code::kCancelled, "the call was cancelled, or its deadline passed");
  if (abandoned()) return cancelled;
  // A program that ended while it was idle is no fault of this call's.
  if (id_ != 0 && !Hand(inputs, bytes, abandoned)) Stop();
  if (id_ == 0) {
    // Loading goes on for the next call, or short deadlines would keep the program from starting.
    RONDO_TRY(OpenWithRoom());
    if (abandoned()) return cancelled;
    if (const Status handed = Hand(inputs, bytes, abandoned); !handed) return Lose(handed.error());
  }
  Result<Message> answer = Channel(socket_, abandoned).Receive(most_bytes + kOverheadBytes);
  return answer ? *std::move(answer) : Lose(answer.error());
}

std::unexpected<Error> Process::Lose(const Error& error) {
  const int status = Stop();
  if (error.code != Code::kUnavailable) return std::unexpected(error);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kOutOfMemoryStatus) return OutOfMemory();
  return Fail(Code::kInternal, "ONNX Runtime's process ended with {} {}; the next call starts anew",
              WIFSIGNALED(status) ? "signal" : "status",
              WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
}

int Process::Stop() {
  int status = 0;
  if (const pid_t id = std::exchange(id_, 0); id != 0) {
    kill(id, SIGKILL);
    while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
    }
  }
  resident_ = {};
  if (socket_ >= 0) close(std::exchange(socket_, -1));
  return status;
}

}  // namespace rondo::fallback
