// ONNX Runtime in a child process, so that no file or call can crash, hang or exhaust the server.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/host_memory.h"
#include "server/model/fallback/channel.h"

namespace rondo::fallback {

// The program rondo-onnxruntime, from the server's own folder, with one file. It is killed where a
// call is abandoned, and started again for the next. Any thread may call it, and calls take turns.
class Process {
 public:
  struct Options {
    int64_t memory_bytes = 0;  // For a call, besides what the program and the file need.
    int threads = 1;
  };

  // Fails where ONNX Runtime refuses the file.
  static Result<std::shared_ptr<Process>> Start(std::string file, const Options& options);

  // The memory that it takes to start with a file of that size.
  static int64_t BytesToLoad(int64_t file_bytes);

  Process(std::string file, const Options& options) : file_(std::move(file)), options_(options) {}
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { Stop(); }

  // As ONNX Runtime infers them. Empty for a scalar, and where it does not know the rank.
  const std::vector<Shape>& output_shapes() const { return output_shapes_; }

  // As Fallback::run.
  Message Run(std::span<const TensorView> inputs, int64_t most_bytes,
              const std::function<bool()>& abandoned);

 private:
  // Gives `attempt` the bytes that the program may take, of which `least` are known to be needed.
  // Where those are too few or find no room, it tries once more with all that it can have.
  Message WithRoom(int64_t least, const std::function<Message(int64_t bytes)>& attempt);
  // On top of what the program has now.
  void Allow(int64_t bytes) const;
  Status Spawn(int64_t bytes);
  // Starts the program, and gives its answer to the file.
  Message Open(int64_t bytes);
  Message OpenWithRoom();
  Message Attempt(std::span<const TensorView> inputs, int64_t bytes, int64_t most_bytes,
                  const std::function<bool()>& abandoned);
  // Has a running program take a call.
  Status Hand(std::span<const TensorView> inputs, int64_t bytes,
              const std::function<bool()>& abandoned) const;
  // Stops the program after the channel's failure, and gives the error for a caller.
  std::unexpected<Error> Lose(const Error& error);
  // Gives the program's status, as waitpid does.
  int Stop();

  const std::string file_;
  const Options options_;
  std::vector<Shape> output_shapes_;

  std::mutex mutex_;  // Guards all below.
  pid_t id_ = 0;      // Zero while it is not running.
  int socket_ = -1;
  Reservation resident_;  // What it holds between calls.
};

}  // namespace rondo::fallback
