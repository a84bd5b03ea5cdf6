// Work on a stream, recorded once and replayed in one launch.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "base/result.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/context.h"

namespace rondo::cuda {

class CudaGraph {
 public:
  // Records what `work` issues on `stream`, and runs none of it.
  static Result<CudaGraph> Capture(cudaStream_t stream, const std::function<Status()>& work);

  explicit operator bool() const { return executable_ != nullptr; }
  Status Launch(cudaStream_t stream) const;

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

// Replays work from a graph once it has been asked for twice.
class GraphCache {
 public:
  // All that the work depends on.
  struct Key {
    std::vector<const void*> addresses;
    std::vector<int> numbers;

    auto operator<=>(const Key&) const = default;
  };

  // `work` issues operations of `context`, and allocates nothing.
  void Run(Context& context, Key key, const std::function<void()>& work);

 private:
  struct Entry {
    CudaGraph graph;
    int64_t last_use = 0;
  };

  std::map<Key, Entry> entries_;
  int64_t uses_ = 0;
};

}  // namespace rondo::cuda
