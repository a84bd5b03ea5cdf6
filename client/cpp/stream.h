// Live sequences on a server, which go on when that server does not.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "proto/translate.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo {

class ReconnectingCall;

// The caller's choice, and private to its stream.
using SequenceId = uint64_t;

struct StreamOptions {
  // A sequence's snapshot is fetched after this many steps or bytes of input, which is what the
  // stream keeps to replay. A snapshot that is N times 256 KiB waits for N times the bytes. A chunk
  // whose rows are single samples counts as one step.
  int64_t snapshot_steps = 1024;
  int64_t snapshot_bytes = 256 << 10;
  // How long requests wait for any replica, after theirs has gone.
  std::chrono::duration<double> resume_timeout{60};
};

// The parts take effect in this order. Where a sequence has an error, no part has changed it.
//
// A tensor by name has the model's own shape for one sequence or one step. Several are joined along
// the first axis.
struct StreamRequest {
  struct Fork {
    SequenceId id = 0, parent = 0;
  };
  struct Chunk {
    SequenceId id = 0;
    int64_t length = 0;
  };

  std::vector<SequenceId> opens;
  std::optional<TensorView> h0, c0;   // [layers, opens, hidden].
  NamedViews first_inputs;            // In place of those: the opens' held inputs and first states.
  std::vector<int64_t> sample_rates;  // For a pipeline: of each open, or none for its own rate.
  std::map<SequenceId, v1::Snapshot> imports;
  std::vector<Fork> forks;
  std::vector<SequenceId> resets;    // These go back to the model's first state.
  std::vector<Chunk> chunks;         // One for each sequence at most.
  std::optional<TensorView> x;       // [steps, inputs], or token ids [steps]: chunk after chunk.
  std::optional<NamedViews> inputs;  // In place of x. A step is then one call of the model.
  // A pipeline's sequence that is closed, has a chunk and is not exported also gives its tail.
  std::vector<SequenceId> exports, closes;
};

struct StreamReply {
  std::optional<Tensor> y;  // In the order of x, or one row for each chunk after a last-step layer.
  std::map<SequenceId, v1::Snapshot> snapshots;
  std::map<SequenceId, Error> errors;
  v1::Execution execution;
  NamedTensors outputs;  // In place of y, for chunks by names or a pipeline's several outputs.
  // Where the model has a frame: each chunk's rows of y, one for each frame that it completed.
  std::vector<int64_t> frames;
  // For a pipeline: each chunk's rows of each of `outputs`.
  std::map<std::string, std::vector<int64_t>, std::less<>> rows;
};

// Any number of threads may share one. Where its server goes, it connects to another, imports each
// sequence's latest snapshot, replays the chunks since, and sends what had no reply. So each
// request takes effect once and is answered once, in order. One that fails as a whole has changed
// nothing, and the stream stays usable.
class Stream {
 public:
  // It runs on a thread that other streams share. So it may call Send, but must not wait for a
  // stream, and should be quick.
  using Callback = std::move_only_function<void(Result<StreamReply>)>;

  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  // Waits for every reply. The sequences end with the stream.
  ~Stream();

  // Copies the request. Outside a callback, it first waits while many others have no reply.
  void Send(const StreamRequest& request, Callback done);
  Result<StreamReply> Send(const StreamRequest& request);

  // The same for one sequence, whose error is the result's.
  Status Open(SequenceId id, const NamedViews& inputs = {});
  Status Open(SequenceId id, int64_t sample_rate);  // For a pipeline. Zero means its own.
  Status Import(SequenceId id, const v1::Snapshot& snapshot);
  Status Fork(SequenceId id, SequenceId parent);
  Result<Tensor> Feed(SequenceId id, const TensorView& x);
  Result<NamedTensors> Feed(SequenceId id, const NamedViews& inputs, int64_t steps = 1);
  Result<v1::Snapshot> Export(SequenceId id);
  Status Close(SequenceId id);
  // Closes a pipeline's sequence, and gives the tail that Close drops, with audio of that type.
  Result<NamedTensors> Finish(SequenceId id, DType type);

  // Until every request so far has its reply.
  void Wait();
  // Fails the requests that have no reply, and all later ones.
  void Cancel();

  // How often its sequences have moved to another call.
  int64_t resumptions() const;
  // Whether its current call goes through shared memory.
  bool uses_shared_memory() const;

 private:
  friend class Client;

  explicit Stream(std::unique_ptr<ReconnectingCall> call);
  Result<StreamReply> SendForOne(const StreamRequest& request);

  std::unique_ptr<ReconnectingCall> call_;
};

}  // namespace rondo
