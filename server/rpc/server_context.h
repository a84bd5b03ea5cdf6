// What the services hand their work to.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "server/access/tokens.h"
#include "server/model/call.h"
#include "server/rpc/intake.h"
#include "server/runtime/runtime.h"
#include "server/runtime/streams/sequence_queues.h"
#include "server/runtime/streams/streams.h"
#include "server/runtime/tapes.h"
#include "server/runtime/training/trainers.h"
#include "server/shared_memory/blocks.h"
#include "server/shared_memory/regions.h"
#include "server/telemetry/metrics.h"

namespace rondo {

class Links;
class RequestTracer;

// What touches the server's files. Each blocks.
struct Storage {
  // Reads the folder of models, and says which models' newest files are not served.
  std::function<Result<std::vector<std::string>>()> reload;
  std::function<Result<TrainerState>(std::string_view caller, std::string_view name)>
      read_checkpoint;
  std::function<Status(std::string_view caller, std::string_view name, const TrainerState&)>
      write_checkpoint;
  // Returns the new version, once it is served if the config wants that.
  std::function<Result<int64_t>(const Trainer&, bool force)> publish;
};

// All of it outlives the services.
struct ServerContext {
  const Runtime& runtime;
  Streams& streams;
  SequenceQueues& sequences;
  Tapes& tapes;
  Trainers& trainers;
  Quotas& quotas;
  Metrics& metrics;
  const Tokens* tokens = nullptr;  // Null where everyone may do everything.
  CallLimits limits;
  bool allow_training = false;
  Storage storage;
  std::shared_ptr<Intake> intake;  // A connection that outlives the server has it too.

  std::atomic<bool> serving = true;  // As the health checks say.
  // The requests, but for those of Rondo's streams, whose replies have not been sent yet, and the
  // streams of links until their last frames are.
  std::atomic<int64_t> calls = 0;

  // Null unless shared memory is allowed.
  Regions* regions = nullptr;
  Blocks* blocks = nullptr;
  Links* links = nullptr;

  RequestTracer* tracer = nullptr;  // Null where no request is traced, or logged as slow.
};

}  // namespace rondo
