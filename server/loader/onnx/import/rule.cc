#include "server/loader/onnx/import/rule.h"

namespace rondo::onnx::lowering {

const Rule* FindRule(std::string_view name, int64_t opset) {
  const Rule* found = nullptr;
  for (const std::span<const Rule> family :
       {ActivationRules(), ArithmeticRules(), ControlRules(), ConvolutionRules(), GeneratorRules(),
        IndexingRules(), LayoutRules(), NormalizationRules(), PoolingRules(), ProductRules(),
        RecurrentRules(), ReductionRules(), ResizeRules(), ScatterRules(), SequenceRules(),
        SignalRules()}) {
    for (const Rule& rule : family) {
      if (rule.name != name || rule.since > opset) continue;
      if (found == nullptr || rule.since > found->since) found = &rule;
    }
  }
  return found;
}

std::vector<ValueId> Step::Reads() const {
  std::vector<ValueId> read = captured;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!Includes(rule->shape_only, index)) read.push_back(inputs[index]);
  }
  return read;
}

}  // namespace rondo::onnx::lowering
