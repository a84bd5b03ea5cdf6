// The states of live sequences, which stay on a device from chunk to chunk.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "kernels/backend.h"

namespace rondo::engine {

// A slot names the row that holds one sequence's state. Work reads that row and writes a spare
// one, and the slot moves there only once the work has succeeded, so work that fails has changed
// nothing. Only work that cannot fail halfway writes in place. It belongs to its back end's thread,
// and the back end outlives it.
class StateTable {
 public:
  static constexpr int32_t kNoSlot = -1;

  // One sequence's way in and out. Outside the table a state is its tensors one after another with
  // no gaps, floats in f32 and integers in i64.
  struct Access {
    // Its state comes from a slot, or else is the given one, or else zero.
    int32_t from = kNoSlot;
    std::string_view given;
    int32_t to = kNoSlot;
    char* exported = nullptr;  // Where given, the last state is written there.
  };

  // The rows that one batch holds. They are spare again when it goes, unless they were committed.
  class Lease {
   public:
    explicit Lease(StateTable& table) : table_(table) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // A row of its own, with any values.
    int32_t Spare();
    // A row that holds the first state of that access once Prepare has been called. It is only to
    // be read.
    int32_t First(const Access& access);
    // Grows the table to the rows that were named so far, and fills those of First.
    void Prepare();
    // Writes the state in each row to its place in host memory. Waits for the back end.
    void Export(std::span<const int32_t> rows, std::span<char* const> places) const;
    // Makes one of its rows that of a slot which First has seen. It cannot fail.
    void Commit(int32_t slot, int32_t row);

   private:
    int32_t Hold(int32_t row);

    StateTable& table_;
    std::vector<int32_t> held_;
    std::vector<std::pair<int32_t, std::string_view>> given_;
  };

  // `states` have the types and shapes of one sequence's.
  StateTable(Backend& backend, std::span<const graph::Port> states);

  // The slot's row, where nothing else holds it, or else kNoSlot. It may be written in place.
  int32_t OwnRow(int32_t slot) const {
    return slot < std::ssize(slots_) && holders_[slots_[slot]] == 1 ? slots_[slot] : kNoSlot;
  }

  // Of a state outside the table.
  int64_t bytes() const { return bytes_; }
  // All rows, as 4-byte words, and the columns of one tensor. They hold until the next Prepare.
  Matrix rows() const { return rows_; }
  Matrix tensor(size_t index) const;

 private:
  struct Span {
    int64_t first = 0, words = 0;
  };

  void Release(int32_t row);
  // Those that it could not grow to, or every later batch would try again and fail.
  void ForgetMissingRows();

  Backend& backend_;
  std::vector<Span> spans_;
  int64_t width_ = 0, bytes_ = 0;
  Buffer rows_;                 // The first is all zeros, and is never written.
  std::vector<int32_t> slots_;  // The row of each.
  std::vector<int32_t> spare_;
  std::vector<int32_t> holders_;  // For each row, how many slots and leases hold it.
};

}  // namespace rondo::engine
