// A plan as the CPU runs it: with tables for its accesses, registers for its maps, and its weights
// packed.
#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <variant>
#include <vector>

#include "engine/plan.h"

namespace rondo::engine::cpu {

// A register holds this many values of either type: a map's elements times the rows side by side.
inline constexpr int64_t kRegisterValues = 512;
inline constexpr int64_t kRegisterWords = 2 * kRegisterValues;

// Where an access begins.
struct Base {
  Storage::Kind kind = Storage::Kind::kScratch;
  graph::Type type = graph::Type::kFloat;
  int64_t place = 0;  // The port, or the word in one row's scratch memory.
  const void* constant = nullptr;
  int64_t offset = 0;
  std::vector<int64_t> per_pass;
  bool moves = false;
};

// Element i lies at starts[i / run] + i % run * stride from the base.
struct Walk : Base {
  std::vector<int32_t> starts;
  int64_t run = 1, stride = 0;
};

struct Operation {
  Instruction::Kind kind = Instruction::Kind::kApply;
  graph::Op op = graph::Op::kCopy;
  graph::Type type = graph::Type::kFloat, operand_type = graph::Type::kFloat;
  std::array<int32_t, 3> operands{};
  int32_t target = 0;  // Its register.
  Walk walk;
  int64_t entry_stride = 0;  // Of a gather's table.
  // Whether a load may leave its values where they are, or an operation may write straight to
  // where its `store` would.
  bool in_place = false;
  int32_t store = 0;
  graph::Scalar number{};
  int32_t fault = 0;
};

struct MapRoutine {
  int64_t size = 0;
  std::vector<Operation> code;
  bool touches_scratch = false;  // Otherwise a tile gains nothing, and its rows run one by one.
};

// One axis is walked in vectors, and the other is looped over.
struct ReduceRoutine {
  graph::Reduction reduction = graph::Reduction::kSum;
  int64_t size = 0, terms = 0;
  bool walks_terms = false;
  std::vector<Walk> operands;
  std::vector<std::vector<int64_t>> looped;  // The offsets along the other axis, for each operand.
  Base out;
};

// Panels [groups, outputs / width, depth + 1, width], whose first row is the bias.
struct PackedWeights {
  int64_t width = 0, panels = 0;
  hwy::AlignedFreeUniquePtr<float[]> values;
};

// A product over a part of its depth. Summing in parts keeps a deep one accurate.
struct PartialProduct {
  struct Operand : Base {
    std::vector<int32_t> groups, places, depth;
  };

  int64_t groups = 0, places = 0, outputs = 0, depth = 0;
  bool adds = false;  // To what the parts before it gave. It then has no bias.
  std::vector<Operand> operands;
  PackedWeights for_tiles, for_rows;
};

struct ProductRoutine {
  std::vector<PartialProduct> parts;
  graph::Op activation = graph::Op::kCopy;
  float parameter = 0;
  Base out;
};

struct Routine;

struct LoopRoutine {
  int64_t count = 0;
  std::vector<Routine> body;
  bool over_steps = false;
};

struct Routine {
  std::variant<MapRoutine, ReduceRoutine, ProductRoutine, LoopRoutine> work;
  // Unless it is a loop, it can stop between its units: a map's elements, a reduction's outputs or
  // a product's places. It runs best on a multiple of `grain` of them.
  int64_t units = 0, grain = 1;
  int64_t unit_cost = 1;  // For one row, in operations on floats, roughly.
};

// Immutable. The plan that it was made from outlives it.
struct Routines {
  std::vector<Routine> steps;
  int64_t scratch_words = 0;  // Of one row.
  int64_t registers = 0, most_operations = 0;
  int64_t weight_bytes = 0;  // With the constants and the tables.
  bool tiles = false;  // Whether a tile's scratch memory is small enough to stay in the caches.
};

// A tile has `width` rows.
Routines MakeRoutines(const Plan& plan, int64_t width, bool may_tile);

}  // namespace rondo::engine::cpu
