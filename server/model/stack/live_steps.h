// The quick way for chunks of a few steps, which most of live sequences' are.
//
// The thread that receives a call writes its rows to the fused step's arena, and a reply thread
// reads the results from there. The device's thread only looks up the rows' states, and launches.
#pragma once

#include <span>

#include "engine/state_table.h"
#include "kernels/fused_step.h"
#include "server/model/call.h"

namespace rondo {

// As ModelRunner's functions of the same names. Its arguments outlive it.
class LiveSteps {
 public:
  // `embedding` is on the back end, and empty where the model has none.
  LiveSteps(Backend& backend, const Model& model, FusedStep& step, engine::StateTable& table,
            Matrix embedding)
      : backend_(backend), model_(model), step_(step), table_(table), embedding_(embedding) {}

  void Stage(Call& call) const;
  bool Launch(std::span<const Call* const> calls);

 private:
  class Rows;
  class Launching;

  // Writes the call to the first `end` bytes of the arena, and returns whether it had room.
  bool Write(const Call& call, Rows& rows, int64_t end) const;
  void ListRows(const Call& call, Rows& rows) const;

  Backend& backend_;
  const Model& model_;
  FusedStep& step_;
  engine::StateTable& table_;
  Matrix embedding_;
};

}  // namespace rondo
