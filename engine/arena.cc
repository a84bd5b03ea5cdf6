#include "engine/arena.h"

#include <algorithm>
#include <utility>

namespace rondo::engine {

void Lives::Note(const Step& step) {
  step.ForEachAccess([&](const Access& access, bool /*writes*/) {
    if (plan_.storages[access.storage].kind != Storage::Kind::kScratch) return;
    Life& life = lives_.try_emplace(access.storage, now_).first->second;
    life.last = now_;
    // Each pass of that loop writes a part of it, which the other passes must leave alone.
    for (size_t depth = 0; depth < access.per_pass.size(); ++depth) {
      if (access.per_pass[depth] != 0) life.first = std::min(life.first, loops_[depth]);
    }
  });
}

void Lives::Loop(const std::function<void()>& body) {
  const int64_t before = now_;
  Advance();
  loops_.push_back(before);
  body();
  loops_.pop_back();
  for (auto& [storage, life] : lives_) {
    if (life.first <= before && life.last > before) life.last = now_;
  }
  Advance();
}

void Lives::NoteInTurn(std::span<const Step> steps) {
  for (const Step& step : steps) {
    if (const auto* loop = std::get_if<LoopStep>(&step.work)) {
      Loop([&] { NoteInTurn(loop->body); });
    } else {
      Note(step);
      Advance();
    }
  }
}

Arena LayOut(const Plan& plan, const Lives::All& lives) {
  std::vector<std::pair<int64_t, int32_t>> by_birth;
  for (const auto& [storage, life] : lives) by_birth.emplace_back(life.first, storage);
  std::ranges::sort(by_birth);
  Arena arena;
  std::multimap<int64_t, int32_t> live;  // By offset.
  const auto words = [&](int32_t storage) { return Padded(plan.storages[storage].words()); };
  for (const auto& [birth, storage] : by_birth) {
    std::erase_if(live, [&](const auto& at) { return lives.at(at.second).last < birth; });
    int64_t offset = 0;
    for (const auto& [taken, other] : live) {
      if (offset + words(storage) <= taken) break;
      offset = std::max(offset, taken + words(other));
    }
    live.emplace(offset, storage);
    arena.offsets[storage] = offset;
    arena.words = std::max(arena.words, offset + words(storage));
  }
  return arena;
}

}  // namespace rondo::engine
