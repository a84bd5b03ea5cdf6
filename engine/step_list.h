// The steps of a plan or of a loop's body, while they are being added.
#pragma once

#include <vector>

#include "engine/plan.h"

namespace rondo::engine {

// Appends an instruction to a map's code, and returns the name of its value. A load of what the
// code has already loaded or stored takes that value instead.
int32_t Append(Instruction instruction, MapStep& map);

class StepList {
 public:
  // A map joins the last step that it has to wait for, where that is a map over the same elements.
  // Otherwise it comes last, or if it is `eager` right after that step.
  void Add(Step step, bool eager = false);

  std::vector<Step> Take() && { return std::move(steps_); }

 private:
  std::vector<Step> steps_;
  std::vector<Touched> touched_;
};

// Makes one map of a loop's body, and marks the loop, where that gives a scan. `depth` counts the
// loops around it.
void JoinIntoScan(LoopStep& loop, size_t depth);

// Removes the stores to scratch memory that nothing reads, and the code that only they need.
void RemoveDeadCode(Plan& plan);

}  // namespace rondo::engine
