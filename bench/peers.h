// Every way in which cuDNN runs a problem.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/cudnn/trial.h"
#include "kernels/testing/runner.h"

namespace rondo::bench {

struct Peer {
  std::string name;
  std::unique_ptr<cudnn::Rnn> rnn;
  cudnn::Trial trial;

  // y, and after a backward pass dx and the weights' gradients.
  Result<testing::Results> Download() const;
};

// Each algorithm that cuDNN accepts, with each accumulator and kind of product, in a CUDA graph, on
// the inputs that `runner` holds. The problem's states and their gradients are zero.
std::vector<Peer> MakePeers(cuda::Context& context, const cudnn::Handle& handle,
                            const testing::Problem& problem, const testing::Runner& runner,
                            Pass pass, bool with_states);

}  // namespace rondo::bench
