// Shares a plan's steps out among a GPU's kernels, and its storages among the GPU's memories.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <variant>
#include <vector>

#include "base/divide.h"
#include "engine/arena.h"
#include "engine/plan.h"

namespace rondo::engine::cuda {

// Of a block, on every GPU from sm_80 on.
inline constexpr int kMostSharedBytes = 96 << 10;

// Of one kernel, whose parameter may have 4 KiB.
inline constexpr size_t kMostPorts = 96;

// A kernel that is generated for its steps. Either one block takes a row through all of them, with
// their values in shared memory, or several blocks share a row of one large step.
struct Generated {
  std::span<const Step> steps;
  int64_t blocks_per_row = 1;
  int64_t threads = 0;
  std::set<const Step*> barriers;  // The steps before which the block's threads meet.
  Arena shared;
};

// A product of all rows together, on the tensor cores.
struct Multiplied {
  const Step* step = nullptr;
};

struct Kernel;

// A loop whose body needs several kernels, or that is too long for one.
struct Repeated {
  const Step* step = nullptr;
  std::vector<Kernel> body;
};

struct Kernel {
  std::variant<Generated, Multiplied, Repeated> work;
};

// It views the plan.
struct Partition {
  std::vector<Kernel> kernels;
  Arena global;  // Of one row.
};

Partition MakePartition(const Plan& plan);

}  // namespace rondo::engine::cuda
