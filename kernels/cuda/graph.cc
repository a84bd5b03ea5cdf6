#include "kernels/cuda/graph.h"

#include <algorithm>
#include <utility>

namespace rondo::cuda {

Result<CudaGraph> CudaGraph::Capture(cudaStream_t stream, const std::function<Status()>& work) {
  RONDO_TRY(RONDO_CUDA(cudaStreamBeginCapture, stream, cudaStreamCaptureModeRelaxed));
  const Status issued = work();
  Owned<cudaGraph_t, cudaGraphDestroy> recording;
  const Status ended = RONDO_CUDA(cudaStreamEndCapture, stream, std::out_ptr(recording));
  RONDO_TRY(issued);
  RONDO_TRY(ended);
  CudaGraph graph;
  RONDO_TRY(RONDO_CUDA(cudaGraphInstantiateWithFlags, std::out_ptr(graph.executable_),
                       recording.get(), 0));
  return graph;
}

Status CudaGraph::Launch(cudaStream_t stream) const {
  return RONDO_CUDA(cudaGraphLaunch, executable_.get(), stream);
}

void GraphCache::Run(Context& context, Key key, const std::function<void()>& work) {
  constexpr size_t kMaxEntries = 128;
  if (!context.ok()) return;
  if (entries_.size() == kMaxEntries && !entries_.contains(key)) {
    entries_.erase(
        std::ranges::min_element(entries_, {}, [](auto& at) { return at.second.last_use; }));
  }
  Entry& entry = entries_[std::move(key)];
  if (std::exchange(entry.last_use, ++uses_) == 0) return work();
  if (!entry.graph) {
    Result<CudaGraph> graph =
        CudaGraph::Capture(context.stream(), [&] { return work(), Status(); });
    if (!context.Record(graph.transform([](auto&) {}))) return;
    entry.graph = *std::move(graph);
  }
  context.Record(entry.graph.Launch(context.stream()));
}

}  // namespace rondo::cuda
