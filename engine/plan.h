// A graph as a list of steps on memory, with its maps fused. Every back end compiles this.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::engine {

// An array that each row has for itself, unless it is a constant.
struct Storage {
  enum class Kind : uint8_t { kPort, kScratch, kConstant };

  int64_t words() const { return size * SizeOf(type) / 4; }

  Kind kind = Kind::kScratch;
  graph::Type type = graph::Type::kFloat;
  int64_t size = 0;
  int32_t port = 0;  // Among the inputs and then the outputs.
  std::shared_ptr<const graph::Constant::Values> values;
  bool moves = false;  // Whether it is a port that moves on with each of a launch's steps.
};

// Some elements of a storage, with the axes that a node's operand has.
struct Access {
  int32_t storage = 0;
  int64_t offset = 0;
  std::vector<graph::Layout> axes;
  // For each loop around it from the outermost on, what a pass adds to the offset. The last is
  // not zero.
  std::vector<int64_t> per_pass;

  auto operator<=>(const Access&) const = default;
};

// Its place in a map's code is the name of its value.
struct Instruction {
  enum class Kind : uint8_t {
    kNumber,
    kLoad,
    kGather,  // From the table `access`, at the index `operands[0]`.
    kApply,
    kStore,  // Of `operands[0]`.
  };

  int operand_count() const {
    return kind == Kind::kApply ? Arity(op) : kind >= Kind::kGather ? 1 : 0;
  }
  bool has_access() const { return kind != Kind::kNumber && kind != Kind::kApply; }

  Kind kind = Kind::kApply;
  graph::Type type = graph::Type::kFloat;  // Of its value.
  graph::Op op = graph::Op::kCopy;
  std::array<int32_t, 3> operands{};
  Access access;
  graph::Scalar number{};
  int32_t fault = 0;  // What it reports at a fault, if it can have one. Its value is then zero.
};

// Runs its code for each element. No element reads what another writes.
struct MapStep {
  int64_t size = 0;
  std::vector<Instruction> code;
};

// In these two, `out` is contiguous.
struct ReduceStep {
  graph::Reduction reduction = graph::Reduction::kSum;
  std::vector<Access> operands;
  Access out;
};

struct ProductStep {
  graph::Product product;
  std::vector<Access> operands;
  Access out;
};

struct Step;

struct LoopStep {
  int64_t count = 1;
  std::vector<Step> body;
  // Whether the body is one map, none of whose elements reads what another writes in any pass.
  bool is_scan = false;
  bool over_steps = false;  // Whether it has a pass for each of a launch's steps, not `count`.
};

struct Step {
  // Calls visit(access, whether it is written), in a loop's body too.
  void ForEachAccess(const std::function<void(const Access&, bool writes)>& visit) const;
  // Of one row, as graph::Work counts.
  int64_t Work() const;
  // "product 64 x 72 -> 24" and so on, with its origin.
  std::string Text() const;

  std::variant<MapStep, ReduceStep, ProductStep, LoopStep> work;
  std::string origin;
};

// The storages that some steps touch.
struct Touched {
  void Add(const Step& step);
  bool WaitsFor(const Touched& earlier) const;

  std::set<int32_t> read, written;
};

struct Plan {
  static constexpr size_t kMostLoopDepth = 8;

  std::vector<Storage> storages;
  std::vector<Step> steps;
};

// The memory that a step reads and writes for one row, with its constants.
int64_t BytesOf(const Plan& plan, const Step& step);

struct PlanOptions {
  // Whether products touch only scratch memory, and reductions only that and constants.
  bool sums_on_scratch = false;
  bool reads_outputs = false;  // Whether a value that is an output needs no other memory.
};

// The graph has no recurrence. With states, it runs as Launch says. Fault n of the plan is
// `faults[n - 1]`, which it adds.
Result<Plan> MakePlan(const graph::Graph& graph, const PlanOptions& options,
                      std::vector<Error>& faults);

}  // namespace rondo::engine
