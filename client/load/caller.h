// One of a load's callers, which sends the same values again and again.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/load/load.h"
#include "client/load/tally.h"

namespace rondo::load {

// One thread at a time may call it. All that it is given outlives it.
class Caller {
 public:
  // What the callers' messages are cut from.
  struct Values {
    static Result<Values> For(const Load& load, const v1::ModelInfo& model);

    Tensor x, dy;  // Each as rows: enough for any message.
    bool last_step = false;
  };

  Caller(const Client& client, const Load& load, const Values& values, int64_t index);

  // Opens its stream's sequences.
  Status Open();
  // Only a stream's returns before the tally has the reply.
  void Send(Tally& tally, Clock::time_point due);
  // Until every message has its reply.
  void Wait();

  const std::optional<Stream>& stream() const { return stream_; }

 private:
  void ReplaceSequences();
  // Returns the message's steps.
  int64_t LengthenChunks();
  // For the request's chunks, which have so many in all.
  TensorView NextSteps(int64_t steps);
  Result<v1::Execution> Call() const;

  const Client& client_;
  const Load& load_;
  const Values& values_;
  const int64_t first_, rows_;
  double to_replace_, to_lengthen_;  // The rows that are owed.
  int64_t replaced_ = 0, lengthened_ = 0;
  int64_t longer_ = 0;          // In the last message.
  std::vector<size_t> played_;  // Each row's place in the sound, in bytes.
  std::string sound_;           // Of the last message.
  StreamRequest request_;
  std::optional<Stream> stream_;
};

}  // namespace rondo::load
