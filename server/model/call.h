// A request that has been checked against its model: tensors by port, and rows with lengths.
//
// Every kind of request becomes a Call. The kinds differ only in how they lay out its tensors:
//
//   Call::Check         Forward's and Backward's x and y, padded to [steps, batch]
//   Call::CheckNamed    one call in the model's own names and shapes
//   Call::CheckChunks   a stream's chunks one after another, as x and y or by name
//
// For a stream's message, take CheckChunks, or WithoutSteps where it has no chunks. Copy that for
// each device, and AddRow for each sequence. FirstStates makes a row's `given` state. Afterwards
// Reply::failed_rows has the rows that failed alone, and ReadOutputs gives outputs by name.
#pragma once

#include <cstdint>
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
#include "server/model/model.h"

namespace rondo {

// What a runner keeps of a forward pass for its backward pass. It belongs to the runner's thread,
// and goes before the runner does.
struct KeptPass {
  virtual ~KeptPass() = default;

  int64_t bytes = 0;  // On the device.
};

// What a runner has worked out for a call before its batch. Any thread may destroy it.
struct Preparation {
  virtual ~Preparation() = default;
};

class AudioChunks;
struct GraphPass;
struct TrainStep;

using NamedViews = std::map<std::string, TensorView, std::less<>>;

// The tensors of Forward, Backward or a trainer's step, whose sizes agree with their shapes. It
// owns no bytes or names.
struct Request {
  Pass pass = Pass::kForward;
  TensorView x;
  std::optional<TensorView> lengths, h0, c0;
  std::optional<TensorView> dy, dhn, dcn;
  bool batch_first = false;
  std::vector<std::string_view> gradients;  // Empty for all.
  std::optional<TensorView> targets;
  bool f32_reply = false;
  // In place of x and what goes with it, and of dy, dhn and dcn.
  std::optional<NamedViews> inputs;
  NamedViews output_gradients;
};

struct CallLimits {
  int64_t steps = 1'000'000;
  int64_t batch = 65'536;
  int64_t message_bytes = int64_t{256} << 20;
};

// A row that is a live sequence. Every row of a batch is read before any is written.
struct StreamRow {
  static constexpr int32_t kNoSlot = -1;

  // Its state comes from a slot, or else is the given one, or else the model's first. So a row
  // whose `from` is kNoSlot and whose `to` is its sequence's slot resets that sequence.
  int32_t from = kNoSlot;
  std::string_view given;  // `Model::state_bytes` of FirstStates or of a snapshot.
  int32_t to = kNoSlot;
  bool exported = false;  // Whether the reply holds its last state.
  // Its chunk's place among the message's chunks, and among their steps.
  int64_t chunk = 0;
  int64_t first = 0;
};

struct Reply {
  NamedTensors tensors;
  std::string states;  // Of each exported row in turn, even of one that failed.
  // In order. Their slots are as they were, and their outputs are zero.
  std::vector<std::pair<int64_t, Error>> failed_rows;
};

// A call's rows, in memory that its device reads and writes in place. Any thread may use it, one at
// a time.
struct StagedCall {
  virtual ~StagedCall() = default;

  // Once its batch has ended.
  virtual Reply TakeReply() = 0;

  int64_t most_rows = INT64_MAX;  // Of a batch of such calls.
};

// The model and the tensors' bytes outlive it. Its checks fail with an error that names the tensor
// and what the model needs.
struct Call {
  enum class Place : uint8_t { kAlone, kStartOfSequence, kLaterInSequence };
  using Outputs = std::vector<std::pair<std::string, Tensor>>;

  // A graph's backward pass is CheckGraphPass's.
  static Result<Call> Check(const Model& model, const Request& request, const CallLimits& limits);

  // `inputs` may have first states too, and has the held inputs, unless a sequence has those
  // already. `wanted` names outputs, and is empty for all.
  static Result<Call> CheckNamed(const Model& model, const NamedViews& inputs,
                                 std::vector<std::string> wanted, Place place,
                                 const CallLimits& limits);

  // These three have no rows yet, and each of their rows fails alone. Tensors begin with the steps
  // of all the chunks; an output after a last-step layer begins with the chunks. By name, one
  // step's shape follows: that of one call of an ONNX file, or else x's width.
  static Result<Call> CheckChunks(const Model& model, const TensorView& x, int64_t chunks,
                                  const CallLimits& limits);
  static Result<Call> CheckChunks(const Model& model, const NamedViews& inputs, int64_t steps,
                                  int64_t chunks, const CallLimits& limits);
  static Call WithoutSteps(const Model& model, const CallLimits& limits);

  // Gives it so many rows. Without `given`, each has all the steps.
  Status SetLengths(const std::optional<TensorView>& given, int64_t padded_steps, int64_t rows);
  // The caller has checked the row's token ids.
  void AddRow(const StreamRow& row, int64_t length);
  // A stack trusts token ids, so they are checked before its batch. A graph checks its own. The
  // row's steps begin at the position `first`; `row` is for the error.
  Status CheckTokenIds(const Model& model, int64_t row, int64_t first, int64_t stride,
                       int64_t length) const;

  // The wanted outputs of a call by name, from its reply's tensors.
  Outputs ReadOutputs(const Model& model, NamedTensors reply) const;

  int64_t batch() const { return std::ssize(lengths); }
  // Null where the call has none for that port.
  const TensorView* input(std::string_view port) const;
  // What the outputs take in a message, as far as their shapes are known.
  int64_t ReplyBytes() const;

  // Where a step of a row lies in the tensors, counted in steps, and how far on its next one is.
  int64_t Position(int64_t row, int64_t step) const {
    if (!stream_rows.empty()) return stream_rows[row].first + step;
    return batch_first ? row * steps + step : step * batch() + row;
  }
  int64_t stride() const { return stream_rows.empty() && !batch_first ? batch() : 1; }
  // The same for y after a last-step layer.
  int64_t LastStepRow(int64_t row) const {
    return stream_rows.empty() ? row : stream_rows[row].chunk;
  }
  // Any row, with the state that it begins with unless that is zero.
  StreamRow RowAt(int64_t row) const;

  Pass pass = Pass::kForward;
  NamedViews inputs;  // A stack's ports have Request's names, and a graph's those of its file.
  // What the reply holds. A graph's sizes are settled when it runs, and until then may be zero.
  std::map<std::string, Shape> outputs;
  std::vector<std::string> wanted;  // Of a call by name: the outputs in the caller's order.
  bool by_name = false;             // Otherwise a graph's outputs lie side by side in y.
  Shape leading;                    // The axes before those of a step.
  bool batch_first = false;
  bool token_ids = false;  // Whether x is integers.
  DType reply_type = DType::kF32;
  // Empty, or as large as the y of a stack's Forward. That then goes here, and has no bytes in the
  // reply. It stays valid until the call ends, and is never read.
  std::span<char> y_room;

  int64_t steps = 0;  // With the padding.
  std::vector<int64_t> lengths;
  int64_t tokens = 0;                  // The sum of the lengths.
  std::vector<StreamRow> stream_rows;  // One for each row, or none.
  bool rows_fail_alone = false;        // Otherwise a row's error is the call's.
  std::string_view first_state;        // Of the rows that have no other. Empty for zero.
  bool gives_state = false;            // Whether its caller has sent any state.

  // For a graph: the shapes of a step's inputs, and the batch that its states follow.
  std::vector<Shape> step_shapes;
  int64_t state_batch = 1;

  // Of a call that differentiates or trains a graph, in place of its tensors above.
  std::shared_ptr<GraphPass> graph_pass;

  // A forward pass is kept in `kept`, or a backward pass finds one there and spends it; the
  // latter's x has no bytes.
  bool weight_gradients = false;  // Whether any is among the outputs.
  std::unique_ptr<KeptPass>* kept = nullptr;
  TrainStep* train_step = nullptr;

  int64_t bytes = 0;  // Of the request and the reply.
  int64_t reply_limit = 0;
  int64_t work = 1;  // Of a step, as Model's.
  std::shared_ptr<Preparation> preparation;
  std::shared_ptr<StagedCall> staged;   // Where its runner has staged it.
  std::shared_ptr<AudioChunks> audio;   // Of a pipeline's request, which its steps are cut from.
  std::shared_ptr<NamedTensors> owned;  // What the checks have made, and the views above show.
};

// That the model can take a sequence chunk by chunk.
Status CheckHasSequences(const Model& model);
// That it has each of those outputs, and that none comes twice.
Status CheckWantedOutputs(const Model& model, std::span<const std::string> wanted);
// That it has a backward pass.
Status CheckHasGradients(const Model& model);
// That a tensor, if it is there, is floats of that shape, which is `meaning`.
Status CheckFloats(const Model& model, std::string_view name,
                   const std::optional<TensorView>& tensor, const Shape& needed,
                   std::string_view meaning);
// That h0, c0 or a gradient at them, if it is there, fits that state of a stack: 0 or 1.
Status CheckState(const Model& model, std::string_view name, const std::optional<TensorView>& state,
                  int64_t batch, size_t index);
Status CheckReplyBytes(int64_t bytes, const CallLimits& limits);

}  // namespace rondo
