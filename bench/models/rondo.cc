#include <algorithm>
#include <ranges>

#include "bench/models/side.h"
#include "engine/executable.h"
#include "graph/ports.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "server/loader/onnx/import/importer.h"

namespace rondo::bench {
namespace {

class RondoSide final : public Side {
 public:
  RondoSide(const ModelCase& model, std::unique_ptr<Backend> backend, DType precision)
      : model_(model), backend_(std::move(backend)), precision_(precision) {}

  Status Load(const NamedTensors& inputs) override {
    RONDO_ASSIGN(const auto importer, onnx::Importer::Open(model_.file));
    std::vector<Shape> shapes;
    for (const onnx::Value& input : model_.file.graph().input()) {
      shapes.push_back(StepShape(inputs.at(input.name()), model_.states.contains(input.name())));
    }
    RONDO_ASSIGN(graph_, importer->Import(shapes));
    const auto find = [](const std::vector<graph::Port>& ports, const std::string& name) {
      return static_cast<int32_t>(std::ranges::find(ports, name, &graph::Port::name) -
                                  ports.begin());
    };
    for (const auto& [input, output] : model_.states) {
      graph_.states.push_back({find(graph_.inputs, input), find(graph_.outputs, output)});
      states_.push_back(graph_.inputs.at(graph_.states.back().input));
    }
    RONDO_ASSIGN(const auto compiled, engine::Compile(graph_, *backend_, {precision_}));
    executable_ = engine::MakeExecutable(*backend_, compiled);
    table_ = std::make_unique<engine::StateTable>(*backend_, states_);
    RunToEnd(executable_->Load());
    return backend_->Finish();
  }

  Result<NamedTensors> Run(const NamedTensors& inputs) override {
    int64_t streams = 0, steps = 0;
    for (const auto& [name, tensor] : inputs) {
      streams = tensor.shape[0];
      if (!model_.states.contains(name)) steps = tensor.shape[1];
    }
    outputs_.clear();
    for (const graph::Port& port : graph_.outputs) {
      Shape shape = port.shape;
      if (!IsNextState(port.name)) shape.insert(shape.begin(), steps);
      shape.insert(shape.begin(), streams);
      outputs_[port.name] = Tensor::Zeros(port.type, shape);
    }
    streams_.assign(streams, {});
    rows_.clear();
    for (int64_t index = 0; index < streams; ++index) rows_.push_back(RowOf(inputs, index, steps));
    RunToEnd(executable_->Run(rows_, *table_));
    RONDO_TRY(backend_->Finish());
    for (int64_t index = 0; index < streams; ++index) {
      RONDO_TRY(rows_[index].status);
      const char* from = streams_[index].last.data();
      for (const graph::Port& state : states_) {
        const int64_t size = Elements(state.shape);
        char* to =
            outputs_[model_.states.at(state.name)].bytes.data() + index * size * SizeOf(state.type);
        graph::WritePort(from, graph::TypeOf(state.type), to, state.type, size);
        from += size * SizeOf(graph::TypeOf(state.type));
      }
      rows_[index].state = {.from = static_cast<int32_t>(index)};
    }
    return outputs_;
  }

  Result<double> Time(int64_t calls) override {
    const double seconds = executable_->Time(rows_, *table_, calls);
    RONDO_TRY(backend_->Finish());
    return seconds;
  }

  Result<std::string> Explain() override {
    std::string text = executable_->Explain(std::ssize(rows_));
    RONDO_TRY(backend_->Finish());
    return text;
  }

 private:
  struct Stream {
    std::vector<engine::Steps<const char>> inputs;
    std::vector<engine::Steps<char>> outputs;
    std::string first, last;
  };

  bool IsNextState(const std::string& name) const {
    return std::ranges::contains(model_.states | std::views::values, name);
  }

  engine::Row RowOf(const NamedTensors& inputs, int64_t index, int64_t steps) {
    Stream& stream = streams_[index];
    for (const graph::Port& port : graph_.inputs) {
      if (model_.states.contains(port.name)) continue;
      const Tensor& tensor = inputs.at(port.name);
      const int64_t bytes = Elements(port.shape) * SizeOf(tensor.type);
      stream.inputs.push_back({tensor.bytes.data() + index * steps * bytes, tensor.type, bytes});
    }
    for (const graph::Port& port : graph_.outputs) {
      if (IsNextState(port.name)) continue;
      const int64_t bytes = Elements(port.shape) * SizeOf(port.type);
      stream.outputs.push_back(
          {outputs_[port.name].bytes.data() + index * steps * bytes, port.type, bytes});
    }
    stream.first = stream.last = std::string(table_->bytes(), '\0');
    char* to = stream.first.data();
    for (const graph::Port& state : states_) {
      const Tensor& tensor = inputs.at(state.name);
      const int64_t size = Elements(state.shape);
      graph::ReadPort(tensor.bytes.data() + index * size * SizeOf(tensor.type), tensor.type, to,
                      graph::TypeOf(state.type), size);
      to += size * SizeOf(graph::TypeOf(state.type));
    }
    return {
        steps,
        stream.inputs,
        stream.outputs,
        {.given = stream.first, .to = static_cast<int32_t>(index), .exported = stream.last.data()}};
  }

  const ModelCase& model_;
  std::unique_ptr<Backend> backend_;
  DType precision_;
  graph::Graph graph_;
  std::vector<graph::Port> states_;
  std::unique_ptr<engine::Executable> executable_;
  std::unique_ptr<engine::StateTable> table_;
  std::vector<Stream> streams_;
  std::vector<engine::Row> rows_;
  NamedTensors outputs_;
};

}  // namespace

Result<std::unique_ptr<Side>> MakeRondoSide(const ModelCase& model, bool gpu, DType precision) {
  if (!gpu)
    return std::make_unique<RondoSide>(
        model, std::make_unique<cpu::Backend>(cpu::Backend::Options()), precision);
  RONDO_ASSIGN(std::unique_ptr<Backend> backend, cuda::Open({}));
  return std::make_unique<RondoSide>(model, std::move(backend), precision);
}

}  // namespace rondo::bench
