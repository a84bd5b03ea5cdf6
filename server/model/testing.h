// Models and calls for tests.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kernels/testing/problem.h"
#include "server/model/call.h"
#include "server/model/model.h"

namespace rondo::testing {

// A bare stack with the weights that Problem::Random gives that spec.
BareStack RandomStack(const StackSpec& spec);
// Under the name "random".
Model ModelOf(BareStack stack);
inline Model RandomModel(const StackSpec& spec) { return ModelOf(RandomStack(spec)); }

// Random sequences as a caller lays them out, with NaN in the padding.
class PaddedBatch {
 public:
  PaddedBatch(const Model& model, const std::vector<int64_t>& lengths, int64_t steps,
              bool batch_first = false, DType type = DType::kF32);

  // These view this batch. A backward call wants `gradients`, or all.
  Request MakeRequest(Pass pass, std::vector<std::string_view> gradients = {}) const;
  Call MakeCall(Pass pass, std::vector<std::string_view> gradients = {}) const;

  // Names each tensor of `reply` that misses the bounds of the model's precision against each row's
  // solo run in the reference, or whose padding is not zero.
  std::string Misses(const NamedTensors& reply) const;

 private:
  const Model& model_;
  bool batch_first_;
  NamedTensors inputs_;
  std::map<std::string, std::vector<float>> expected_;
};

}  // namespace rondo::testing
