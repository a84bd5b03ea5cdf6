// A recurrent stack on a back end, and a pass through it.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "kernels/backend.h"
#include "kernels/layer.h"
#include "kernels/packing.h"
#include "kernels/resumable.h"
#include "kernels/spec.h"

namespace rondo {

// A stack's weights, packed for a back end that outlives it.
class Stack {
 public:
  // Fails with kUnimplemented where no kernel of the back end serves such a stack.
  static Result<Stack> Create(Backend& backend, const StackSpec& spec, const StackWeights& weights);

  // The same a layer and direction at a time, each an operation of the back end with pauses for
  // other work. Until it has them all, the stack has no other use.
  Stack(Backend& backend, const StackSpec& spec) : backend_(&backend), spec_(spec) {}
  Resumable AddLayer(const LayerWeights& weights);

  // An operation of the back end: gives a layer other weights, which are in its memory, in f32 and
  // without gaps. No pass may be under way. After a failure, the stack is of use only once this has
  // succeeded.
  void Replace(int64_t index, const PerWeight<Matrix>& weights);

  Backend& backend() const { return *backend_; }
  const StackSpec& spec() const { return spec_; }
  Layer& layer(int64_t index) const { return *layers_[index]; }
  // Which kernel serves the first window of such a batch.
  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const;

 private:
  Backend* backend_;
  StackSpec spec_;
  std::vector<std::unique_ptr<Layer>> layers_;
};

// One batch's way through a stack: Forward once, then perhaps Backward once. Both are operations of
// the stack's back end, and after a failure the pass is over. The stack, the packing and the
// matrices passed in outlive the pass.
//
// States have `spec.count() * packing.batch()` rows: each layer and direction in turn, by rank.
class StackPass {
 public:
  struct Options {
    Pass pass = Pass::kForward;  // The last that will run.
    bool weight_gradients = true;
    int64_t window_steps = Layer::kMaxSteps;
    // It bounds a layer's scratch memory where its weights are too few to do so.
    int64_t window_tokens = 1 << 16;
    // Windows beyond this much tape keep only their first state, and are computed again.
    int64_t tape_bytes = int64_t{2} << 30;
    Dropout dropout;  // Between the layers.
  };

  StackPass(const Stack& stack, const Packing& packing, const Options& options);

  // `x` has a row for each token, in any floating-point type. Advances `state` in place.
  Resumable Forward(Matrix x, State state);

  // `dy` is f32. Takes `dstate` in place from the final state's gradient to the initial one's.
  Resumable Backward(Matrix dy, State dstate);
  // For a caller that learns only after Forward what is wanted.
  void set_weight_gradients(bool wanted) { options_.weight_gradients = wanted; }

  Matrix y() const { return outputs_.back(); }
  Matrix dx() const { return dx_; }
  Buffer TakeDx() { return std::move(dx_); }
  // A layer's output. Those below the last are kept only for Backward.
  Matrix output(int64_t layer) const { return outputs_[layer]; }
  const PerWeight<Matrix>& gradients(int64_t index) const { return runs_[index].gradients; }

 private:
  // What Backward needs of one window.
  struct Checkpoint {
    Buffer h, c, tape;
  };

  // A window, or some consecutive sequences of a window that has one step.
  struct Part {
    Window window;
    int64_t first_rank = 0;
  };

  // One layer in one direction. The second direction runs forward on reversed tokens.
  struct Run {
    Matrix x, y;
    Buffer own_x, own_y;
    std::vector<Checkpoint> checkpoints;
    PerWeight<Matrix> gradients;
    Buffer own_gradients;
  };

  void CutIntoParts();
  // Both take one layer, in its directions side by side.
  Resumable ForwardLayer(int64_t layer, Matrix x, State state);
  Resumable BackwardLayer(int64_t layer, Matrix dy, Matrix dx, State dstate);
  // These give a run's arguments for a window, and keep or restore its checkpoint.
  ForwardArguments BeginWindow(int64_t index, const Part& part, const State& state);
  ForwardArguments RestoreWindow(int64_t index, const Window& window);
  State StateOf(const State& all, int64_t index, const Part& part) const;
  Buffer Reversed(const Matrix& from);
  // The input of the layer above that one.
  Matrix AfterDropout(int64_t layer);

  const Stack& stack_;
  const StackSpec& spec_;
  Backend& backend_;
  const Packing& packing_;
  Options options_;
  std::vector<Part> parts_;
  std::list<std::array<int32_t, 2>> cuts_;  // The offsets of those that are no whole window.
  Buffer reversal_, input_, dx_;
  std::vector<Buffer> outputs_, dropped_;
  std::vector<Run> runs_;
};

}  // namespace rondo
