// An open-loop load: messages fall due by the clock, whether or not earlier ones have their
// replies, and latency counts from when each was due. So a server that stalls cannot hide it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "client/cpp/client.h"
#include "client/load/histogram.h"

namespace rondo::load {

using Seconds = std::chrono::duration<double>;

enum class Method : uint8_t { kStream, kForward, kBackward };

// Each caller has `batch` of the sequences, and a stream or a thread. The callers' messages are
// spread evenly over the interval.
struct Load {
  int64_t callers() const { return (sequences + batch - 1) / batch; }

  std::string model;
  Method method = Method::kStream;
  int64_t sequences = 1;
  int64_t batch = 1;
  int64_t steps = 1;  // Of each sequence, in each message.
  int64_t width = 0;  // The values in a step, where the model leaves that open.
  // Of a stream: the share of sequences that are replaced each second, and of chunks that have one
  // step more.
  double replaced = 0, longer = 0;
  Seconds interval{0.01};
  // The same messages come first for so long, so that both sides have their memory. Only their
  // failures count.
  Seconds warm_up{};
  Seconds duration{10};
  Seconds grace{1};                  // How long after its end a load that is behind still sends.
  std::optional<Seconds> p99_limit;  // The load ends early once its p99 is sure to be above that.
  StreamOptions stream;
  // A stream's sequences begin with from none to so many steps less one, as if they had come at
  // different times.
  int64_t phases = 1;
  // In place of random values: [samples], which each sequence loops through from a place of its
  // own.
  Tensor sound;
};

// The counts are of messages.
struct Report {
  int64_t due = 0;
  int64_t sent = 0;  // Fewer where the load fell behind by more than its grace, or ended early.
  int64_t failed = 0;
  std::optional<Error> first_error;
  int64_t steps = 0;  // Of all sequences, in the messages that were answered.
  int64_t resumptions = 0;
  int64_t shared_streams = 0;  // That went through shared memory at the end.
  Seconds elapsed{};
  Histogram latency, queue, compute;  // In seconds.
  Histogram batch_size;
  v1::Execution last;
};

// These are called while the sequences are open, about the messages that count.
struct Observer {
  std::function<void()> began = [] {};
  std::function<void(const Report&)> each_second = [](const Report&) {};
  std::function<void()> ended = [] {};
};

// Values uniform within 1.
Result<Tensor> RandomTensor(const Shape& shape, DType type);

Result<Report> Run(const Client& client, const Load& load, const Observer& observer);

}  // namespace rondo::load
