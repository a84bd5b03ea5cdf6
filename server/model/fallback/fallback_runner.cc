#include "server/model/fallback/fallback_runner.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/rearrange.h"
#include "server/model/step_outputs.h"

namespace rondo {
namespace {

using Kind = StatePort::Kind;

// All of a call's work is its preparation. Its batch only takes the reply and moves the slots on.
struct Computed : Preparation {
  Reply reply;
  std::vector<std::pair<int32_t, std::string>> next_states;  // By slot.
};

// Takes one call's rows through the file, step by step.
class Stepper {
 public:
  Stepper(const Signature& signature, const Fallback& fallback, const Call& call,
          const std::function<bool()>& abandoned, Reply& reply)
      : fallback_(fallback),
        signature_(signature),
        call_(call),
        abandoned_(abandoned),
        reply_(reply),
        stored_(signature_.StoredStates(call.state_batch)) {}

  // Advances `state`, which is empty for zero.
  Status RunRow(int64_t row, std::string& state) {
    state.resize(BytesOf(stored_));
    for (int64_t step = 0; step < call_.lengths[row]; ++step)
      RONDO_TRY(RunStep(call_.Position(row, step), state));
    return {};
  }

  // Where no step has shown the outputs' shapes, the declared ones stand in.
  Status Finish() {
    if (!outputs_.empty()) return {};
    std::vector<Port> declared = signature_.outputs;
    for (Port& port : declared) std::ranges::replace(port.shape, kAnySize, 1);
    return PlaceOutputs(std::move(declared));
  }

  // As CheckOutputsFit.
  int64_t unforeseen_bytes() const { return unforeseen_bytes_; }

 private:
  Status RunStep(int64_t position, std::string& state) {
    RONDO_ASSIGN(const std::vector<Tensor> inputs, Inputs(position, state));
    const auto views =
        inputs | std::views::transform(&Tensor::view) | std::ranges::to<std::vector>();
    RONDO_ASSIGN(const std::vector<Tensor> outputs,
                 fallback_.run(views, call_.reply_limit + 2 * std::ssize(state), abandoned_));
    const size_t shown = signature_.outputs.size();
    const size_t carried = std::ranges::count(signature_.states, Kind::kCarried, &StatePort::kind);
    if (outputs.size() != shown + carried)
      return Fail(Code::kInternal, "ONNX Runtime gives {} outputs", outputs.size());
    RONDO_TRY(KeepState(inputs[0], std::span(outputs).subspan(shown), state));
    return WriteOutputs(position, std::span(outputs).first(shown));
  }

  Result<std::vector<Tensor>> Inputs(int64_t position, std::string_view state) const {
    std::vector<Tensor> inputs;
    for (const auto& [port, shape] : std::views::zip(signature_.inputs, call_.step_shapes)) {
      const TensorView& all = *call_.input(port.name);
      const int64_t bytes = Elements(shape) * SizeOf(all.type);
      inputs.push_back(
          Converted({all.type, shape, all.bytes.substr(position * bytes, bytes)}, port.type));
    }
    for (const auto& [port, stored] : std::views::zip(signature_.states, stored_)) {
      Tensor value =
          Converted({stored.type, stored.shape, state.substr(0, BytesOf(stored))}, port.type);
      state.remove_prefix(BytesOf(stored));
      if (port.kind != Kind::kOverlap) {
        inputs.push_back(std::move(value));
        continue;
      }
      RONDO_ASSIGN(value.shape, OverlapShape(signature_, inputs[0].shape, call_.state_batch));
      inputs[0] = Concatenate(std::array{value.view(), inputs[0].view()}, value.shape.size() - 1);
    }
    return inputs;
  }

  Status KeepState(const Tensor& input, std::span<const Tensor> next, std::string& state) const {
    char* to = state.data();
    for (const auto& [index, stored] : std::views::enumerate(stored_)) {
      const Kind kind = signature_.states[index].kind;
      if (kind == Kind::kCarried) {
        RONDO_TRY(CheckNextState(stored, next[index].shape));
        std::ranges::copy(Converted(next[index].view(), stored.type).bytes, to);
      } else if (kind == Kind::kOverlap) {
        const int64_t overlap = signature_.overlap();
        const Tensor last =
            Slice(input.view(), input.shape.size() - 1, input.shape.back() - overlap, overlap);
        std::ranges::copy(Converted(last.view(), stored.type).bytes, to);
      }
      to += BytesOf(stored);
    }
    return {};
  }

  Status PlaceOutputs(std::vector<Port> outputs) {
    RONDO_ASSIGN(unforeseen_bytes_, CheckOutputsFit(call_, outputs));
    places_ = MakeOutputs(call_, outputs, reply_);
    outputs_ = std::move(outputs);
    return {};
  }

  Status WriteOutputs(int64_t position, std::span<const Tensor> values) {
    if (outputs_.empty()) {
      std::vector<Port> outputs;
      for (const auto& [port, value] : std::views::zip(signature_.outputs, values))
        outputs.push_back({port.name, value.type, value.shape});
      RONDO_TRY(PlaceOutputs(std::move(outputs)));
    }
    for (const auto& [port, place, value] : std::views::zip(outputs_, places_, values)) {
      if (value.shape != port.shape) {
        return Invalid("the graph gives {} as {} for one step and {} for another; send each alone",
                       Quoted(port.name), ShapeText(port.shape), ShapeText(value.shape));
      }
      if (place.data == nullptr) continue;
      std::ranges::copy(Converted(value.view(), place.type).bytes,
                        place.data + position * place.stride);
    }
    return {};
  }

  const Fallback& fallback_;
  const Signature& signature_;
  const Call& call_;
  const std::function<bool()>& abandoned_;
  Reply& reply_;
  const std::vector<Port> stored_;
  std::vector<Port> outputs_;  // With the shapes of the first step.
  std::vector<OutputPlace> places_;
  int64_t unforeseen_bytes_ = 0;
};

class FallbackRunner final : public ModelRunner {
 public:
  FallbackRunner(Backend& backend, const Model& model, const Fallback& fallback)
      : model_(model),
        fallback_(fallback),
        on_cpu_(backend.traits().name == "cpu"),
        memory_limit_(backend.pool().limit()) {}

  Status Compile() override {
    return on_cpu_ ? Status() : Fail(Code::kUnimplemented, "ONNX Runtime runs on the CPU alone");
  }
  Resumable Load() override { co_return; }

  Result<bool> Ready(Call& call) override {
    RONDO_TRY(CheckRoom(call));
    return false;
  }

  Status Prepare(Call& call, const std::function<bool()>& abandoned) override {
    const auto computed = std::make_shared<Computed>();
    Reply& reply = computed->reply;
    Stepper stepper(model_.signature, fallback_, call, abandoned, reply);
    for (int64_t index = 0; index < call.batch(); ++index) {
      const StreamRow row = call.RowAt(index);
      std::string state = StateOf(row);
      const Status ran = stepper.RunRow(index, state);
      if (!ran && (ran.error().code != Code::kInvalidArgument || !call.rows_fail_alone)) return ran;
      if (!ran) FailRow(call, index, ran.error(), reply);
      if (row.exported) reply.states += state;
      if (ran && row.to != StreamRow::kNoSlot)
        computed->next_states.emplace_back(row.to, std::move(state));
    }
    RONDO_TRY(stepper.Finish());
    call.bytes += stepper.unforeseen_bytes();
    call.preparation = computed;
    return {};
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    auto& computed = static_cast<Computed&>(*calls[0]->preparation);
    const std::scoped_lock lock(mutex_);
    for (const int32_t slot : computed.next_states | std::views::keys)
      slots_.resize(std::max<size_t>(slots_.size(), slot + 1));
    for (auto& [slot, state] : computed.next_states) slots_[slot] = std::move(state);
    replies[0] = std::move(computed.reply);
    co_return;
  }

  std::string_view kernel(Pass pass, int64_t /*batch*/, int64_t /*steps*/) const override {
    return pass == Pass::kForward ? "onnxruntime" : "";
  }

  Resumable Explain(const Call& /*call*/, int64_t /*streams*/, std::string& text) override {
    text = Format("ONNX Runtime runs each call alone, in a child process, because {}\n",
                  model_.engine_reason);
    co_return;
  }

 private:
  // The states lie outside the back end's pool, and so are held to its limit here.
  Status CheckRoom(const Call& call) const {
    int64_t count = call.state_batch;
    for (const StreamRow& row : call.stream_rows) count = std::max<int64_t>(count, row.to + 1);
    if (model_.state_bytes() <= memory_limit_ / count) return {};
    return Fail(Code::kResourceExhausted,
                "{} states of {} bytes are past the limit of {} bytes (--max-device-bytes)", count,
                model_.state_bytes(), memory_limit_);
  }

  std::string StateOf(const StreamRow& row) {
    if (row.from == StreamRow::kNoSlot) return std::string(row.given);
    const std::scoped_lock lock(mutex_);
    return slots_.at(row.from);
  }

  const Model& model_;
  const Fallback& fallback_;
  const bool on_cpu_;
  const int64_t memory_limit_;
  std::mutex mutex_;  // Guards the one below.
  std::vector<std::string> slots_;
};

}  // namespace

std::unique_ptr<ModelRunner> MakeFallbackRunner(Backend& backend, const Model& model,
                                                const Fallback& fallback) {
  return std::make_unique<FallbackRunner>(backend, model, fallback);
}

}  // namespace rondo
