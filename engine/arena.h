// Lays scratch storages out in one piece of memory, which they share where their lives do not meet.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "engine/plan.h"

namespace rondo::engine {

// The first and the last moment at which each scratch storage is in use.
class Lives {
 public:
  struct Life {
    int64_t first = 0, last = 0;
  };

  using All = std::map<int32_t, Life>;  // By storage.

  explicit Lives(const Plan& plan) : plan_(plan) {}

  // The step, which is no loop, runs at the present moment.
  void Note(const Step& step);
  // What follows begins only once all so far has ended.
  void Advance() { ++now_; }
  // `body` notes one pass of a loop.
  void Loop(const std::function<void()>& body);
  // Steps that run one after another.
  void NoteInTurn(std::span<const Step> steps);

  int64_t now() const { return now_; }
  const All& all() const { return lives_; }

 private:
  const Plan& plan_;
  std::vector<int64_t> loops_;  // The moment before each loop that is open.
  All lives_;
  int64_t now_ = 0;
};

// In 4-byte words, and in multiples of four of them.
struct Arena {
  std::map<int32_t, int64_t> offsets;  // By storage.
  int64_t words = 0;
};

constexpr int64_t Padded(int64_t words) { return (words + 3) / 4 * 4; }

Arena LayOut(const Plan& plan, const Lives::All& lives);

}  // namespace rondo::engine
