// Chooses how a recurrence runs on a GPU. It estimates and does not measure, so that the same batch
// gets the same kernel, and so the same bits, after every start.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/divide.h"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/tiling.h"

namespace rondo::cuda {

inline constexpr int kMaxClusterBlocks = 16;

// What a kernel may use of a GPU. Those that take all turns fit one block on a multiprocessor.
struct Capacity {
  int multiprocessors = 0;
  int shared_bytes = 0;  // For a block.
  bool hopper = false;
  std::array<int, kMaxClusterBlocks + 1> clusters{};  // By their blocks, how many run at once.
};

// Each turn is a cuBLAS product and a small kernel.
struct Stepwise {};

// A block for each sequence.
struct Solo {};

// One step, by a cluster for each few sequences.
struct Single {
  int units;  // In a block.
};

struct Persistent {
  Geometry geometry;
  int teams;  // For each direction, in one launch. A larger batch takes more launches.
};

struct Plan {
  std::variant<Stepwise, Solo, Single, Persistent, Tiling> way;
  double cycles = 0;  // For a step, with its share of the start and of the input product.
  int rank = 0;       // Among the plans for its workload.

  // Whether the recurrence's kernel takes the input product too.
  bool fuses_input() const;
  // "solo", "single", "block", "cluster", "grid", "tiled" or "stepwise".
  std::string_view kernel() const;
  std::string Describe() const;
};

struct Workload {
  Problem problem;
  int64_t batch = 1;
  int64_t steps = 1;
  int directions = 1;  // That run side by side.
  int inputs = 0;      // The width of x.
};

constexpr int Ceil(int64_t count, int64_t size) { return static_cast<int>(DivideUp(count, size)); }
constexpr int RoundUp(int64_t count, int size) { return Ceil(count, size) * size; }

// Every sensible way to run it, the fastest first. There is one at least, but int8 has only those
// of the tiled kernel.
std::vector<Plan> RankPlans(const Workload& work, const Capacity& capacity);

}  // namespace rondo::cuda
