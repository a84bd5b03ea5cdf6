// Chooses how a recurrence runs on a GPU. It estimates and does not measure, so that the same batch
// gets the same kernel, and so the same bits, after every start.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/geometry.h"

namespace rondo::cuda {

inline constexpr int kMaxClusterBlocks = 16;

// What the persistent kernel may use of a GPU. It fits one block on a multiprocessor.
struct Capacity {
  int multiprocessors = 0;
  int shared_bytes = 0;  // For a block.
  bool hopper = false;
  std::array<int, kMaxClusterBlocks + 1> clusters{};  // By their blocks, how many run at once.
};

struct Plan {
  // Of the persistent kernel. Without one, and unless `solo`, each turn is a cuBLAS product and a
  // small kernel.
  std::optional<Geometry> geometry;
  int teams = 0;      // For each direction, in one launch. A larger batch takes more launches.
  int rank = 0;       // Among the plans for its workload.
  double cycles = 0;  // For a step, with its share of the start.
  bool solo = false;  // A block for each sequence.

  // "solo", "block", "cluster", "grid" or "stepwise".
  std::string_view kernel() const;
  std::string Describe() const;
};

struct Workload {
  Problem problem;
  int64_t batch = 1;
  int64_t steps = 1;
  int directions = 1;  // That run side by side.
};

// Every sensible way to run it, the fastest first. There is one at least.
std::vector<Plan> RankPlans(const Workload& work, const Capacity& capacity);

}  // namespace rondo::cuda
