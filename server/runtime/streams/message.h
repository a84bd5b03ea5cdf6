// What a stream's client sends, and what it gets back. proto/rondo/v1/rondo.proto has the rules.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/call.h"
#include "server/model/snapshot.h"
#include "server/runtime/job.h"

namespace rondo {

using SequenceId = uint64_t;

struct StreamMessage {
  // That the parts agree with each other, whatever the sequences and their models are.
  Status Check(const CallLimits& limits) const;

  // Of all its chunks, once it is checked.
  int64_t steps() const { return std::ranges::fold_left(lengths, int64_t{0}, std::plus()); }

  // Whether it has chunks, and no part that takes effect before them.
  bool StartsWithChunks() const {
    return !chunks.empty() && opens.empty() && imports.empty() && forks.empty() && resets.empty();
  }

  // Calls `visit` with every id in the message, until it returns true.
  bool AnyId(const auto& visit) const {
    for (const auto& [id, snapshot] : imports) {
      if (visit(id)) return true;
    }
    for (const std::span<const SequenceId> ids :
         {opens, forks, parents, resets, chunks, exports, closes}) {
      if (std::ranges::any_of(ids, visit)) return true;
    }
    return false;
  }

  std::shared_ptr<const void> owner;  // Of all that the views below show.
  int64_t bytes = 0;
  std::string_view model;  // With any version, as ModelName has it.
  Status readable;         // Whether its tensors' sizes agree with their shapes.

  std::span<const SequenceId> opens;
  std::optional<TensorView> h0, c0;
  NamedViews first_inputs;
  std::vector<std::pair<SequenceId, Result<Snapshot>>> imports;  // Past their own Check.
  std::span<const SequenceId> forks, parents;
  std::span<const SequenceId> resets;
  std::span<const SequenceId> chunks;
  std::span<const int64_t> positions, lengths;
  std::optional<TensorView> x;
  std::optional<NamedViews> inputs;
  std::span<const SequenceId> exports, closes;
  std::vector<std::string_view> traceparents;
};

struct StreamReply {
  // What ran on one version of the model. The times are those of its slowest job.
  struct Part {
    int64_t version = 0, chunks = 0;
    Seconds queue_time{}, compute_time{};
  };

  Status accepted;  // Of the whole message.
  std::optional<Tensor> y;
  NamedTensors outputs;
  std::vector<int64_t> frames;  // Each chunk's steps in the outputs, where the model has a frame.
  // In place of those for a pipeline whose results are in `outputs`.
  std::map<std::string, std::vector<int64_t>, std::less<>> rows;
  std::vector<std::pair<SequenceId, Snapshot>> snapshots;  // They view the jobs' outcomes.
  std::vector<std::pair<SequenceId, Error>> errors;
  bool handover = false;

  // The job that took longest, if there was one.
  const Model* model = nullptr;
  const Outcome* outcome = nullptr;
  // For the metrics: the time since the message arrived, and what it did.
  Seconds duration{};
  int64_t chunks = 0;
  int64_t opened = 0, imported = 0, forked = 0;
  std::vector<Part> parts;
  std::vector<std::pair<int64_t, Code>> errors_by_version;
  // For traces.
  Clock::time_point arrived;
  std::span<const std::string_view> traceparents;
};

}  // namespace rondo
