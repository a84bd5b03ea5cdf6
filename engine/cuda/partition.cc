#include "engine/cuda/partition.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace rondo::engine::cuda {
namespace {

constexpr int64_t kMostThreads = 256;
constexpr int64_t kMostSharedWords = kMostSharedBytes / 4;
constexpr int64_t kMostBlocksPerRow = 2048;
constexpr size_t kMostSteps =
    320;  // Of one kernel. Compiling takes more than its share of time past that.

// A kernel cannot be stopped, so the host repeats a longer loop.
constexpr double kMostStepsInLoop = 1 << 16;
constexpr double kStepsInScanPass = 1.0 / 16;  // It waits for no barrier, and seldom for memory.
constexpr int64_t kMostScanWork = int64_t{1} << 33;
// Of a scan that has a kernel to itself. Small blocks spread its few threads over the GPU.
constexpr int64_t kScanThreads = 64;

bool IsScan(const Step& step) {
  const auto* loop = std::get_if<LoopStep>(&step.work);
  return loop != nullptr && loop->is_scan;
}

// How many threads a step can use for one row.
int64_t Parallelism(const Step& step) {
  if (const auto* map = std::get_if<MapStep>(&step.work)) return map->size;
  if (const auto* own = std::get_if<ProductStep>(&step.work)) {
    return own->product.places * own->product.groups * own->product.outputs;
  }
  if (const auto* reduce = std::get_if<ReduceStep>(&step.work)) {
    const std::vector<graph::Layout>& axes = reduce->operands[0].axes;
    return axes[0].size() * std::clamp<int64_t>(axes[1].size() / 16, 1, kMostThreads);
  }
  int64_t most = 1;
  for (const Step& inner : std::get<LoopStep>(step.work).body)
    most = std::max(most, Parallelism(inner));
  return most;
}

// Where loops do much of the work, more threads than they can use only slow their barriers.
int64_t ThreadsFor(std::span<const Step> steps) {
  int64_t most = 1, most_in_loops = 1;
  double work = 0, work_in_loops = 0;
  for (const Step& step : steps) {
    const bool loop = std::holds_alternative<LoopStep>(step.work);
    most = std::max(most, Parallelism(step));
    if (loop) most_in_loops = std::max(most_in_loops, Parallelism(step));
    (loop ? work_in_loops : work) += static_cast<double>(step.Work());
  }
  return 2 * work_in_loops > work ? most_in_loops : most;
}

// Whether one block would take long over it.
bool IsLarge(const Step& step) {
  if (const auto* map = std::get_if<MapStep>(&step.work)) return map->size > 1 << 15;
  return step.Work() > (std::holds_alternative<ReduceStep>(step.work) ? 1 << 17 : 1 << 19);
}

// A block that multiplies for one row reads all the weights for it. That is worth it while they
// are few, and all the more where it saves launches.
bool DeservesTensorCores(const Step& step, bool in_loop, bool saves_launches) {
  const auto* own = std::get_if<ProductStep>(&step.work);
  if (own == nullptr) return false;
  const graph::Product& product = own->product;
  if (product.outputs < 8 || product.depth() < 8 || product.groups > 1 << 15) return false;
  const int64_t weights = std::ssize(*product.weights), each = weights / product.groups;
  const int64_t most = in_loop              ? 1 << 15
                       : product.places > 1 ? 1 << 14
                       : saves_launches     ? 1 << 13
                                            : 1 << 10;
  return each > most || weights > 1 << 16 || IsLarge(step);
}

// With each pass of its loops.
double StepsInTurn(const Step& step) {
  const auto* loop = std::get_if<LoopStep>(&step.work);
  if (loop == nullptr) return 1;
  double steps = 0;
  for (const Step& inner : loop->body) steps += StepsInTurn(inner);
  return steps * static_cast<double>(loop->count) * (loop->is_scan ? kStepsInScanPass : 1);
}

bool FitsBlock(const Step& step, bool in_loop, bool saves_launches) {
  if (const auto* loop = std::get_if<LoopStep>(&step.work)) {
    if (loop->is_scan && Parallelism(step) > kMostThreads && IsLarge(step)) return false;
    return !loop->over_steps && StepsInTurn(step) <= kMostStepsInLoop &&
           std::ranges::all_of(loop->body,
                               [](const Step& inner) { return FitsBlock(inner, true, true); });
  }
  return !IsLarge(step) && !DeservesTensorCores(step, in_loop, saves_launches);
}

class Partitioner {
 public:
  explicit Partitioner(const Plan& plan) : plan_(plan), lives_(plan) {}

  Partition Run() && {
    Partition partition{Cut(plan_.steps, /*in_loop=*/false)};
    Lives::All global = lives_.all();
    size_t next = 0;
    PlaceInSharedMemory(partition.kernels, next, global);
    partition.global = LayOut(plan_, global);
    return partition;
  }

 private:
  std::vector<Kernel> Cut(std::span<const Step> steps, bool in_loop) {
    std::vector<Kernel> kernels;
    while (!steps.empty()) {
      size_t count = 0;
      std::set<int32_t> ports;
      while (count < std::min(steps.size(), kMostSteps) &&
             FitsBlock(steps[count], in_loop, count > 0) && AddPorts(steps[count], ports))
        ++count;
      const Step& first = steps[0];
      Kernel& kernel = kernels.emplace_back();
      const bool spreads =
          IsScan(first) && StepsInTurn(first) <= kMostStepsInLoop && first.Work() <= kMostScanWork;
      if (const auto* loop = std::get_if<LoopStep>(&first.work); loop && count == 0 && !spreads) {
        lives_.Loop([&] { kernel.work = Repeated{&first, Cut(loop->body, /*in_loop=*/true)}; });
      } else if (count == 0 && DeservesTensorCores(first, in_loop, false)) {
        kernel.work = Multiplied{&first};
        lives_.Note(first);
      } else {
        kernel.work = Generate(steps.first(std::max(count, 1UZ)), /*spread=*/count == 0);
      }
      lives_.Advance();
      steps = steps.subspan(std::max(count, 1UZ));
    }
    return kernels;
  }

  // Returns whether they still fit one kernel.
  bool AddPorts(const Step& step, std::set<int32_t>& ports) const {
    step.ForEachAccess([&](const Access& access, bool /*writes*/) {
      if (plan_.storages[access.storage].kind == Storage::Kind::kPort) ports.insert(access.storage);
    });
    return ports.size() <= kMostPorts;
  }

  Generated Generate(std::span<const Step> steps, bool spread) {
    Generated kernel{steps};
    const int64_t most = ThreadsFor(steps);
    kernel.threads = std::min((most + 31) / 32 * 32, kMostThreads);
    if (spread && IsScan(steps[0])) {
      kernel.threads = kScanThreads;
      kernel.blocks_per_row = std::min(DivideUp(most, kScanThreads), 8 * kMostBlocksPerRow);
    } else if (spread) {
      kernel.threads = kMostThreads;
      const int64_t each = std::holds_alternative<ReduceStep>(steps[0].work) ? 1 : 4;
      kernel.blocks_per_row = std::clamp<int64_t>(most / kMostThreads / each, 2, kMostBlocksPerRow);
    }
    const int64_t first = lives_.now();
    FindBarriers(steps, kernel);
    spans_.push_back({first, lives_.now()});
    return kernel;
  }

  // A loop has barriers of its own, before it and after each pass.
  void FindBarriers(std::span<const Step> steps, Generated& kernel) {
    Touched pending;
    for (const Step& step : steps) {
      if (const auto* loop = std::get_if<LoopStep>(&step.work)) {
        lives_.Loop([&] { FindBarriers(loop->body, kernel); });
        pending = {};
        continue;
      }
      Touched own;
      own.Add(step);
      if (own.WaitsFor(pending)) {
        kernel.barriers.insert(&step);
        lives_.Advance();
        pending = {};
      }
      pending.Add(step);
      lives_.Note(step);
    }
  }

  // Takes what lives within one kernel out of `global`, as far as it fits.
  void PlaceInSharedMemory(std::vector<Kernel>& kernels, size_t& next, Lives::All& global) const {
    for (Kernel& kernel : kernels) {
      if (auto* loop = std::get_if<Repeated>(&kernel.work))
        PlaceInSharedMemory(loop->body, next, global);
      auto* generated = std::get_if<Generated>(&kernel.work);
      if (generated == nullptr) continue;
      const Lives::Life span = spans_[next++];
      if (generated->blocks_per_row > 1) continue;
      Lives::All local;
      for (const auto& [storage, life] : global) {
        if (life.first >= span.first && life.last <= span.last) local[storage] = life;
      }
      for (int64_t most = kMostSharedWords;
           (generated->shared = LayOut(plan_, local)).words > kMostSharedWords; most /= 2) {
        std::erase_if(local,
                      [&](const auto& at) { return plan_.storages[at.first].words() > most; });
      }
      for (const auto& [storage, life] : local) global.erase(storage);
    }
  }

  const Plan& plan_;
  Lives lives_;
  std::vector<Lives::Life> spans_;  // Of each generated kernel.
};

}  // namespace

Partition MakePartition(const Plan& plan) { return Partitioner(plan).Run(); }

}  // namespace rondo::engine::cuda
