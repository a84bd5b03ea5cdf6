#include "server/loader/onnx/import/iteration.h"

namespace rondo::onnx::lowering {
namespace {

// The body is followed once all the same, for the shapes and types of what it would stack.
Outcome WithoutPasses(Evaluator& evaluator, const Iteration& iteration) {
  Emitter& b = evaluator.emitter();
  Outcome outcome{FirstValues(evaluator, iteration)};
  if (iteration.stacked.empty()) return outcome;
  Iteration padded = iteration;
  for (auto& [id, all] : padded.scanned) all.value = b.Extract(all.value, 0, 0, 1);
  BeginPass(evaluator, padded, 0, outcome.carried);
  evaluator.Run(*iteration.body);
  for (const ValueId id : iteration.stacked) {
    const Array& one = ArrayOf(evaluator[id]);
    outcome.stacks.push_back(
        {b.Full(Joined({{0}, one.value.shape()}), one.value.type, 0), one.type});
  }
  return outcome;
}

// Compiling such a loop can take time that grows with the square of its passes.
constexpr int64_t kMostUnrolled = 512;

Outcome Unroll(Evaluator& evaluator, const Iteration& iteration) {
  Outcome outcome{FirstValues(evaluator, iteration)};
  std::vector<std::vector<Value>> rows(iteration.stacked.size());
  for (int64_t pass = 0; Continues(evaluator, iteration, pass, outcome.carried); ++pass) {
    if (pass == kMostUnrolled) {
      graph::Throw(Code::kUnimplemented, "its passes differ from each other, and are more than {}",
                   kMostUnrolled);
    }
    BeginPass(evaluator, iteration, pass, outcome.carried);
    evaluator.Run(*iteration.body);
    for (size_t index = 0; index < outcome.carried.size(); ++index) {
      outcome.carried[index] = evaluator.Counted(evaluator[iteration.carried[index].output]);
    }
    for (size_t index = 0; index < rows.size(); ++index) {
      rows[index].push_back(ArrayOf(evaluator[iteration.stacked[index]]).value);
    }
  }
  for (size_t index = 0; index < rows.size(); ++index) {
    outcome.stacks.push_back({evaluator.emitter().Stack(rows[index], 0),
                              ArrayOf(evaluator[iteration.stacked[index]]).type});
  }
  return outcome;
}

}  // namespace

bool Continues(Evaluator& evaluator, const Iteration& iteration, int64_t pass,
               const std::vector<Item>& carried) {
  return pass < iteration.limit && (!iteration.conditional || evaluator.IsTrue(carried[0]));
}

void BeginPass(Evaluator& evaluator, const Iteration& iteration, int64_t pass,
               const std::vector<Item>& carried) {
  Emitter& b = evaluator.emitter();
  evaluator.Count(1 + std::ssize(carried) + std::ssize(iteration.scanned));
  if (iteration.counter != kAbsent) {
    evaluator[iteration.counter] = Array{b.Integers(iteration.counter_shape, {pass}), DType::kI64};
  }
  for (size_t index = 0; index < carried.size(); ++index) {
    evaluator[iteration.carried[index].input] = evaluator.Counted(carried[index]);
  }
  for (const auto& [id, all] : iteration.scanned)
    evaluator[id] = Array{b.At(all.value, 0, pass), all.type};
}

std::vector<Item> FirstValues(Evaluator& evaluator, const Iteration& iteration) {
  std::vector<Item> first;
  first.reserve(iteration.carried.size());
  for (const Iteration::Carried& carried : iteration.carried)
    first.push_back(evaluator.Counted(carried.first));
  return first;
}

Outcome Iterate(Evaluator& evaluator, const Iteration& iteration) {
  if (!Continues(evaluator, iteration, 0, FirstValues(evaluator, iteration))) {
    return WithoutPasses(evaluator, iteration);
  }
  std::optional<Outcome> rolled = Roll(evaluator, iteration);
  return rolled ? *std::move(rolled) : Unroll(evaluator, iteration);
}

}  // namespace rondo::onnx::lowering
