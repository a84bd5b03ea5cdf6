// A request that has been checked against its model.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/model.h"

namespace rondo {

// What an engine keeps of a forward pass for its backward pass. It belongs to the engine's thread,
// and goes before the engine does.
struct KeptPass {
  virtual ~KeptPass() = default;

  int64_t bytes = 0;  // On the device.
};

struct TrainStep;

// As it came, but for the tensors' sizes, which agree with their shapes. It owns no bytes or names.
struct Request {
  Pass pass = Pass::kForward;
  TensorView x;
  std::optional<TensorView> lengths, h0, c0;
  std::optional<TensorView> dy, dhn, dcn;
  bool batch_first = false;
  std::vector<std::string_view> gradients;  // Empty for all.
  // Where a forward pass is to be kept, or where a backward pass finds one, and spends it. The
  // latter's x has no bytes.
  std::unique_ptr<KeptPass>* kept = nullptr;
  // For a trainer's step.
  std::optional<TensorView> targets;
  TrainStep* train_step = nullptr;
  bool f32_reply = false;
  std::vector<TensorView> graph_inputs;  // In place of x, for one call of a graph.
};

struct CallLimits {
  int64_t steps = 1'000'000;
  int64_t batch = 65'536;
  int64_t message_bytes = int64_t{256} << 20;
};

// A row that is a live sequence. Every row of a batch is read before any is written.
struct StreamRow {
  static constexpr int32_t kNoSlot = -1;

  // Its state comes from a slot, or else is the given one, or else zero.
  int32_t from = kNoSlot;
  std::span<const float> given;
  int32_t to = kNoSlot;
  bool exported = false;  // Whether the reply holds its last state.
  // Its chunk's place among the message's chunks, and among their steps.
  int64_t chunk = 0;
  int64_t first = 0;
};

struct Call {
  // Fails with an error that names the tensor and what the model needs.
  static Result<Call> Check(const Model& model, Request request, const CallLimits& limits);

  int64_t batch() const { return std::ssize(lengths); }
  bool has_token_ids() const { return !IsFloat(request.x.type); }
  DType reply_type() const {
    return has_token_ids() || request.f32_reply ? DType::kF32 : request.x.type;
  }

  // Where a step of a row lies in x, y and their gradients, in rows of their width.
  int64_t Position(int64_t row, int64_t step) const {
    if (!stream_rows.empty()) return stream_rows[row].first + step;
    return request.batch_first ? row * steps + step : step * batch() + row;
  }
  // The same for y after a last-step layer.
  int64_t LastStepRow(int64_t row) const {
    return stream_rows.empty() ? row : stream_rows[row].chunk;
  }

  Request request;
  int64_t steps = 0;  // With the padding.
  std::vector<int64_t> lengths;
  int64_t tokens = 0;                    // The sum of the lengths.
  std::map<std::string, Shape> outputs;  // What the reply holds.
  bool weight_gradients = false;         // Whether any is among them.
  int64_t bytes = 0;                     // Of the request and the reply.
  std::vector<StreamRow> stream_rows;    // One for each row, or none.

  // For a graph. Calls of one kind share a batch, and may be joined there. Only running shows how
  // large the reply is.
  bool joins = true;
  Shape kind;
  int64_t reply_limit = 0;

  // Sets those for a call of steps, whose x fits the model.
  void NoteSteps(const Model& model, const CallLimits& limits);
};

// The checks that a stream's message shares with a request.

// That the model can take a sequence chunk by chunk.
Status CheckHasSequences(const Model& model);
// That Stream takes it.
Status CheckStreamable(const Model& model);
// That it has a backward pass.
Status CheckHasGradients(const Model& model);
// That x is the model's floats or token ids, with `axes` before their width.
Status CheckXFits(const Model& model, const TensorView& x, std::span<const std::string_view> axes);
Status CheckTokenId(const Model& model, int64_t id, int64_t step, int64_t row);
// That a tensor, if it is there, is floats of that shape, which is `meaning`.
Status CheckFloats(const Model& model, std::string_view name,
                   const std::optional<TensorView>& tensor, const Shape& needed,
                   std::string_view meaning);
// `width` is zero for a state that the model lacks.
Status CheckState(const Model& model, std::string_view name, const std::optional<TensorView>& state,
                  int64_t batch, int64_t width);
Status CheckReplyBytes(int64_t bytes, const CallLimits& limits);

}  // namespace rondo
