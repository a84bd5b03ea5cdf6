#include "server/model/graph/graph_runner.h"

#include <algorithm>
#include <array>
#include <list>
#include <optional>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "engine/faults.h"
#include "server/model/fallback/fallback_runner.h"
#include "server/model/graph/shape_cache.h"
#include "server/model/step_outputs.h"

namespace rondo {
namespace {

using std::ranges::elements_of;

engine::StateTable TableFor(Backend& backend, const Signature& signature, int64_t batch) {
  std::vector<graph::Port> states;
  for (Port& port : signature.StoredStates(batch))
    states.push_back({std::move(port.name), port.type, std::move(port.shape)});
  return {backend, states};
}

// The rows of some calls, which show the calls' tensors and those of their replies.
class Rows {
 public:
  Rows(const Signature& signature, const CompiledStep& step, int64_t state_bytes,
       std::span<const Call* const> calls, std::span<Reply> replies)
      : calls_(calls), replies_(replies) {
    size_t count = 0;
    for (const Call* call : calls) count += call->batch();
    // So that none of them moves.
    rows_.reserve(count);
    inputs_.reserve(count * signature.inputs.size());
    outputs_.reserve(count * step.outputs.size());
    for (const auto [call, reply] : std::views::zip(calls, replies)) {
      const int64_t exports = std::ranges::count(call->stream_rows, true, &StreamRow::exported);
      reply.states.resize(exports * state_bytes);
      Add(*call, InputsOf(signature, step, *call), MakeOutputs(*call, step.outputs, reply),
          reply.states.data(), state_bytes);
    }
  }

  std::span<engine::Row> rows() { return rows_; }

  void NoteFailures() {
    const engine::Row* next = rows_.data();
    for (const auto [call, reply] : std::views::zip(calls_, replies_)) {
      for (int64_t row = 0; row < call->batch(); ++row, ++next) {
        if (!next->status) FailRow(*call, row, next->status.error(), reply);
      }
    }
  }

 private:
  using Input = engine::Steps<const char>;

  // At position 0, with the bytes from one position to the next.
  static std::vector<Input> InputsOf(const Signature& signature, const CompiledStep& step,
                                     const Call& call) {
    std::vector<Input> inputs(signature.inputs.size());
    for (auto [input, port, shape] : std::views::zip(inputs, signature.inputs, step.shapes)) {
      if (const TensorView* tensor = call.input(port.name))
        // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the shape gives the size.
        input = {tensor->bytes.data(), tensor->type, Elements(shape) * SizeOf(tensor->type)};
    }
    return inputs;
  }

  void Add(const Call& call, std::span<const Input> inputs, std::span<const OutputPlace> outputs,
           char* exports, int64_t state_bytes) {
    for (int64_t row = 0; row < call.batch(); ++row) {
      const int64_t first = call.lengths[row] > 0 ? call.Position(row, 0) : 0;
      for (const auto& [data, type, stride] : inputs)
        inputs_.push_back({data + first * stride, type, stride * call.stride()});
      for (const auto& [data, type, stride] : outputs)
        outputs_.push_back({data + first * stride, type, stride * call.stride()});
      const StreamRow own = call.RowAt(row);
      char* exported = own.exported ? std::exchange(exports, exports + state_bytes) : nullptr;
      rows_.push_back({call.lengths[row],
                       std::span(inputs_).last(inputs.size()),
                       std::span(outputs_).last(outputs.size()),
                       {own.from, own.given, own.to, exported}});
    }
  }

  std::span<const Call* const> calls_;
  std::span<Reply> replies_;
  std::vector<engine::Row> rows_;
  std::vector<Input> inputs_;
  std::vector<engine::Steps<char>> outputs_;
};

class GraphRunner final : public ModelRunner {
 public:
  GraphRunner(Backend& backend, const Model& model)
      : backend_(backend),
        model_(model),
        cache_(backend, model),
        states_(TableFor(backend, model.signature, 1)),
        fallback_(MakeFallbackRunner(backend, model,
                                     std::get<GraphSource>(model.computation).fallback)) {}

  Status Compile() override { return cache_.CompileKnown(); }

  // A step runs once, so that no request loads its kernels.
  Resumable Load() override {
    const CompiledStep& step = *cache_.known();
    Call call{.steps = 1, .lengths = {1}, .preparation = cache_.known()};
    NamedTensors zeros;
    for (const auto& [port, shape] : std::views::zip(model_.signature.inputs, step.shapes))
      call.inputs[port.name] = (zeros[port.name] = Tensor::Zeros(port.type, shape)).view();
    const std::array<const Call*, 1> calls = {&call};
    Reply reply;
    co_yield elements_of(Run(calls, {&reply, 1}));
  }

  Result<bool> Ready(Call& call) override {
    std::shared_ptr<CompiledStep> step = cache_.Find(call);
    if (!step) return false;
    RONDO_TRY(Attach(std::move(step), call));
    return true;
  }

  Status Prepare(Call& call, const std::function<bool()>& abandoned) override {
    Result<std::shared_ptr<CompiledStep>> step = cache_.FindOrCompile(call);
    if (step) return Attach(*std::move(step), call);
    const Code code = step.error().code;
    const bool past_limit = code == Code::kUnimplemented || code == Code::kResourceExhausted;
    // A sequence's state is on the device, and a call without rows is there to be explained.
    if (!past_limit || !call.stream_rows.empty() || call.batch() == 0)
      return std::unexpected(step.error());
    const Status ran =
        fallback_->Ready(call).and_then([&](bool) { return fallback_->Prepare(call, abandoned); });
    if (ran) return {};
    return Fail(code == Code::kResourceExhausted ? code : ran.error().code, "{}; and {}",
                step.error().message, ran.error().message);
  }

  std::string_view KernelFor(std::span<const Call* const> calls) const override {
    return IsCompiled(*calls[0]) ? ModelRunner::KernelFor(calls) : fallback_->KernelFor(calls);
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    if (!IsCompiled(*calls[0])) {
      co_yield elements_of(fallback_->Run(calls, replies));
      co_return;
    }
    const std::shared_ptr<Preparation>& preparation = calls[0]->preparation;
    const auto& step = static_cast<const CompiledStep&>(*preparation);
    if (Find(step) == nullptr) co_yield elements_of(LoadStep(preparation));
    if (!backend_.ok()) co_return;
    // States of a larger batch are of no sequence, and last for this run alone.
    std::optional<engine::StateTable> own;
    if (step.state_batch != 1) own.emplace(TableFor(backend_, model_.signature, step.state_batch));
    engine::StateTable& states = own ? *own : states_;
    Rows rows(model_.signature, step, states.bytes(), calls, replies);
    co_yield elements_of(Find(step)->Run(rows.rows(), states));
    if (backend_.ok()) rows.NoteFailures();
  }

  std::string_view kernel(Pass pass, int64_t /*batch*/, int64_t /*steps*/) const override {
    return pass == Pass::kForward ? "graph" : "";
  }

  Resumable Explain(const Call& call, int64_t streams, std::string& text) override {
    const auto& step = static_cast<const CompiledStep&>(*call.preparation);
    if (Find(step) == nullptr) co_yield elements_of(LoadStep(call.preparation));
    if (!backend_.ok()) co_return;
    text = Format("a graph, for inputs of {}:\n",
                  Abridged(step.shapes | std::views::transform(ShapeText)));
    co_yield elements_of(Find(step)->Explain(streams, text));
  }

 private:
  // It is of use for as long as the cache or a call holds its step.
  struct LoadedStep {
    std::weak_ptr<Preparation> step;
    const Preparation* address = nullptr;
    std::unique_ptr<engine::Executable> executable;
  };

  static bool IsCompiled(const Call& call) {
    return dynamic_cast<const CompiledStep*>(call.preparation.get()) != nullptr;
  }

  static Status Attach(std::shared_ptr<CompiledStep> step, Call& call) {
    RONDO_ASSIGN(const int64_t unforeseen, CheckOutputsFit(call, step->outputs));
    call.bytes += unforeseen;
    call.work = step->work;
    call.preparation = std::move(step);
    return {};
  }

  engine::Executable* Find(const Preparation& step) const {
    const auto found = std::ranges::find_if(
        loaded_, [&](const LoadedStep& at) { return at.address == &step && !at.step.expired(); });
    return found == loaded_.end() ? nullptr : found->executable.get();
  }

  Resumable LoadStep(std::shared_ptr<Preparation> step) {
    loaded_.remove_if([](const LoadedStep& at) { return at.step.expired(); });
    std::unique_ptr<engine::Executable> executable =
        engine::MakeExecutable(backend_, static_cast<const CompiledStep&>(*step).compiled);
    co_yield elements_of(executable->Load());
    // Another batch may have loaded it during a pause.
    if (backend_.ok() && Find(*step) == nullptr)
      loaded_.push_back({step, step.get(), std::move(executable)});
  }

  Backend& backend_;
  const Model& model_;
  ShapeCache cache_;
  engine::StateTable states_;
  std::unique_ptr<ModelRunner> fallback_;
  std::list<LoadedStep> loaded_;
};

}  // namespace

std::unique_ptr<ModelRunner> MakeGraphRunner(Backend& backend, const Model& model) {
  return std::make_unique<GraphRunner>(backend, model);
}

bool IsCompiledWithoutFaults(const Call& call) {
  const auto* step = dynamic_cast<const CompiledStep*>(call.preparation.get());
  return step != nullptr && !engine::HasFaults(*step->compiled);
}

}  // namespace rondo
