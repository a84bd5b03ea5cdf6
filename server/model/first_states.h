// The states that sequences begin with, as they are stored.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/model/call.h"

namespace rondo {

// The states and held inputs that a caller may give by name, in the shapes of one sequence.
std::vector<Port> FirstStatePorts(const Model& model);

// The model's first state, with the held inputs of that one. Empty where the model holds none.
std::string StateAfterReset(const Signature& signature, std::string_view state);

// These give `Model::state_bytes` for each of `count` sequences in turn, for StreamRow::given. They
// give nothing where no tensor is given: an empty `given` is the model's own first state.

// By the names of states and held inputs. Each tensor has `count` before one sequence's shape.
// Every held input is needed, and a state that is left out begins as the model's does.
Result<std::string> FirstStates(const Model& model, const NamedViews& given, int64_t count,
                                const CallLimits& limits);

// From a stack's [layers, count, width].
Result<std::string> FirstStates(const Model& model, const std::optional<TensorView>& h0,
                                const std::optional<TensorView>& c0, int64_t count,
                                const CallLimits& limits);

// The state of one call of a graph, whose tensors have the file's shapes at that batch.
Result<std::string> FirstStateOfCall(const Model& model, const NamedViews& given, int64_t batch,
                                     const CallLimits& limits);

// What the config alone gives. Empty where all is zero.
std::string ConfiguredFirstState(const Signature& signature, int64_t batch = 1);

}  // namespace rondo
