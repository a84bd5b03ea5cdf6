#include "server/loader/onnx/import/importer.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/program.h"

namespace rondo::onnx {

using lowering::Program;

Result<std::shared_ptr<const Importer>> Importer::Open(Model file, int64_t memory_bytes,
                                                       bool for_gradients) {
  constexpr int64_t kCopiesOfWeights = 32;
  const int64_t most = graph::Builder::Limits().folded_bytes;
  const int64_t folded_bytes =
      std::min(most, std::min(most, memory_bytes) +
                         kCopiesOfWeights * static_cast<int64_t>(file.ByteSizeLong()));
  return graph::Catching([&] {
    Program program =
        lowering::ReadProgram(std::make_shared<Model>(std::move(file)), for_gradients);
    lowering::OrderSteps(program);
    lowering::TraceData(program);
    return std::make_shared<const Importer>(std::make_shared<Program>(std::move(program)),
                                            folded_bytes);
  });
}

Result<graph::Graph> Importer::Import(std::span<const Shape> inputs) const {
  const Program& program = *program_;
  if (inputs.size() != program.inputs.size()) {
    return Invalid("the graph has {} inputs, and {} shapes were given", program.inputs.size(),
                   inputs.size());
  }
  return graph::Catching([&] {
    lowering::Evaluator evaluator(program);
    lowering::Emitter& b = evaluator.emitter();
    static_cast<graph::Builder&>(b) = graph::Builder({.folded_bytes = folded_bytes_});
    for (const auto& [id, literal] : program.literals) {
      evaluator[id] = lowering::Array{
          b.Shared(literal.shape, graph::TypeOf(literal.type), literal.values), literal.type};
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      graph::Port port = program.inputs[index];
      port.shape = inputs[index];
      evaluator[program.main.inputs[index]] = lowering::Array{b.AddInput(port), port.type};
    }
    evaluator.Run(program.main);
    for (size_t index = 0; index < program.output_names.size(); ++index) {
      const std::string& name = program.output_names[index];
      const auto* output = std::get_if<lowering::Array>(&evaluator[program.main.outputs[index]]);
      if (output == nullptr) lowering::Reject("output {} is no tensor", Quoted(name));
      b.AddOutput(name, output->type, output->value);
    }
    return std::move(b).Finish();
  });
}

std::map<std::string, Importer::Literal> Importer::FloatLiterals() const {
  std::map<std::string, Literal> found;
  for (const auto& [name, id] : program_->literal_names) {
    const lowering::Literal& own = program_->literals.at(id);
    if (IsFloat(own.type) && own.type != DType::kF64 && program_->literal_names.count(name) == 1)
      found[name] = {own.type, own.shape, own.values, program_->sets_shape[id]};
  }
  return found;
}

}  // namespace rondo::onnx
