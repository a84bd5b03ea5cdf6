// A call that differentiates or trains a graph, or keeps its tape.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/model/call.h"

namespace rondo {

// All that the compiled form of a pass depends on.
struct PassShape {
  int64_t padded_steps() const { return leading.empty() ? 1 : leading[batch_first ? 1 : 0]; }
  int64_t rows() const { return leading.size() < 2 ? 1 : leading[batch_first ? 0 : 1]; }

  std::vector<Shape> inputs;  // Of one step.
  int64_t state_batch = 1;
  // Before those in each tensor: nothing for one call of the file, the steps, or also the batch.
  Shape leading;
  bool batch_first = false;
  int64_t steps = 1;    // Of the longest row.
  bool ragged = false;  // Whether any row has fewer.
  bool as_y = false;    // Whether the outputs lie side by side, in one.
  bool training = false;
  std::vector<bool> seeded;  // The outputs, and then the next states, that get a gradient.
  std::vector<bool> wanted;  // The inputs, states and weights that give one.

  bool operator==(const PassShape&) const = default;
};

struct GraphPass {
  // Lets it outlast its request.
  void OwnInputs();
  // A view of a tensor that it then holds.
  TensorView Own(Tensor tensor) {
    return owned.emplace_back(std::make_shared<Tensor>(std::move(tensor)))->view();
  }

  PassShape shape;
  std::vector<TensorView> inputs;  // And then the states, each with every row's.
  // These three go by the outputs and then the next states. An empty name is not for the reply.
  std::vector<std::string> output_names, reply_names;
  std::vector<std::optional<TensorView>> seeds;
  // By the inputs, the states and the weights, likewise.
  std::vector<std::string> gradient_names;
  std::optional<DType> reply_type;  // Of floats. Otherwise each port's own.
  uint32_t key = 0;                 // Of its random numbers.
  std::vector<std::shared_ptr<const Tensor>> owned;
};

// Whether a request for gradients or a tape goes to the model's graph, and not to a bare stack.
bool TakesGraphPass(const Model& model, const Request& request);

// That a request's inputs fit. The call runs forward, and gives every output.
//
// By name, a model with state also takes several steps: each input then has [steps] or [steps,
// batch] before its own shape, and in the latter case each state has [batch].
Result<Call> CheckGraphPass(const Model& model, const Request& request, const CallLimits& limits);

// Has such a call give its next states too, under their outputs' names.
void AskForNextStates(Call& call);

// Makes a backward pass of it, with the request's gradients at the outputs. It gives the gradients
// that the request names, or all.
Status AskForGradients(const Model& model, const Request& request, Call& call);

// The signature that such calls follow.
const Signature& GraphSignature(const Model& model);

}  // namespace rondo
