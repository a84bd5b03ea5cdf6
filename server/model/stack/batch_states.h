// Moves the states of a batch's live sequences between the state table and a stack's layers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/state_table.h"
#include "kernels/layer.h"
#include "kernels/packing.h"
#include "server/model/call.h"

namespace rondo {

// A table with a tensor for each layer's h, and then for each layer's c.
engine::StateTable MakeStateTable(Backend& backend, const StackSpec& spec);

// Its arguments outlive it. No slot changes before Commit.
class BatchStates {
 public:
  BatchStates(Backend& backend, engine::StateTable& table, const StackSpec& spec,
              std::span<const Call* const> calls, std::span<Reply> replies, const Packing& packing);

  // Whether every row's first state is in the table.
  bool has_all() const { return !first_.empty() && gaps_ == 0; }

  // These fill in the rows that the table has, and write those that it takes.
  void Load(const State& state);
  void Save(const State& state);

  // Gives the replies their exported states.
  void Export();
  // Waits for the back end, and moves the slots on unless that has failed.
  void Commit();

 private:
  static constexpr int32_t kNoRow = -1;

  // A sequence whose last state is needed.
  struct Ending {
    int64_t rank = 0;
    int32_t slot = StreamRow::kNoSlot;
    char* exported = nullptr;
  };

  void AddRows(const Call& call, Reply& reply, const Packing& packing, int64_t first);
  // Grows the table to the rows that are named.
  void Prepare();
  // The table as a matrix in which each layer's h, or else c, is a row.
  Matrix Layers(size_t state) const;
  // For each layer and each rank that has one of `rows`, its row in Layers.
  std::vector<int32_t> RowsInLayers(size_t state, std::span<const int32_t> rows) const;
  // The same ranks' rows in a batch's state.
  std::vector<int32_t> RowsInBatch(std::span<const int32_t> rows) const;
  void Move(const State& state, std::span<const int32_t> rows, bool to_table);

  Backend& backend_;
  engine::StateTable& table_;
  const StackSpec& spec_;
  engine::StateTable::Lease lease_;
  // By rank: the table's row, or kNoRow. Both are empty where no row is a live sequence.
  std::vector<int32_t> first_, last_;
  int64_t gaps_ = 0;  // In `first_`.
  std::vector<Ending> endings_;
  int64_t exports_ = 0;
};

}  // namespace rondo
