// The states of live sequences, which stay on a device from chunk to chunk.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/layer.h"
#include "kernels/packing.h"
#include "server/model/call.h"

namespace rondo {

// Gives `slots` that many rows at least, and keeps what they hold.
void GrowSlots(Backend& backend, int64_t rows, int64_t width, Buffer& slots);

// A slot holds one sequence's state. The store grows to the highest slot that it is given, and the
// back end outlives it.
class StateStore {
 public:
  // One batch's way in and out of the store. Its calls and their packing outlive it.
  class Visit {
   public:
    Visit(StateStore& store, std::span<const Call* const> calls, const Packing& packing);

    // Whether Load writes every row of the state.
    bool loads_all() const { return std::ssize(loaded_.rows) == rows_; }

    // Whether every row goes from a slot to a slot, and few are exported. A fused step can then
    // work on the store itself, between InStore and ExportFromStore, in place of Load and Save.
    // Only the first of those allocates, and on the device only where the store has to grow.
    bool stays() const;
    struct Rows {
      State state;
      Staged from, to;  // Which of its rows the batch's are, where not the same.
    };
    Rows InStore(std::span<Reply> replies);
    void ExportFromStore();
    // Once the back end has been waited for.
    void TakeExports(std::span<Reply> replies) const;

    // Fills in the rows that come from a slot or from a stream's message.
    void Load(const State& state);

    // Gives each call that exports states a tensor "state", and then writes the slots. After a
    // failure no slot has changed, so the calls can run again.
    void Save(const State& state, std::span<Reply> replies);

   private:
    // Rows of the batch's state, in order, and the store's row for each.
    struct Pairs {
      std::vector<int32_t> rows, stored;
    };

    // `slots` has one for each rank, or kNoSlot.
    static Pairs PairsOf(std::span<const int32_t> slots, int64_t layers);
    bool saves_all() const { return std::ssize(saved_.rows) == rows_; }
    void Grow();
    void LoadGiven(const State& state);
    void Export(const State& state, std::span<Reply> replies);
    Extent exports() const;  // A row for each sequence: its h, and then its c.
    void MakeExports(std::span<Reply> replies) const;
    void FillExports(const void* from, std::span<Reply> replies) const;

    StateStore& store_;
    Backend& backend_;
    std::span<const Call* const> calls_;
    int64_t rows_;
    int64_t slots_ = 0;  // That the store must have.
    Pairs loaded_, saved_;
    Buffer loaded_stored_;
    // These go sequence by sequence, in the calls' order.
    std::vector<int32_t> given_, exported_;
    Staged exported_slots_, exported_states_;
  };

  StateStore(Backend& backend, const StackSpec& spec) : backend_(backend), spec_(spec) {}

 private:
  Backend& backend_;
  StackSpec spec_;
  Buffer h_, c_;  // A row for each slot and layer, in that order.
};

}  // namespace rondo
