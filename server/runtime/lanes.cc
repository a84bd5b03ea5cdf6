#include "server/runtime/lanes.h"

#include <algorithm>

namespace rondo {
namespace {

// A job moves its tensors in about this much for each window that it stands for.
constexpr double kWindowBytes = 4 << 20;

}  // namespace

size_t Lanes::SizeOf(const Call& call, int64_t window_work) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(std::max<int64_t>(b, 1));
  };
  double windows = std::max({ratio(call.steps, Layer::kMaxSteps),
                             static_cast<double>(call.tokens) * ratio(call.work, window_work),
                             static_cast<double>(call.bytes) / kWindowBytes});
  size_t size = 0;
  for (; windows > 0.125 && size < kLastSize; ++size) windows /= 8;
  return size;
}

Lane& Lanes::Of(const LoadedModel* model, bool live, size_t size) {
  if (!live && size >= Job::kFirstLongSize) model = nullptr;
  return lanes_.try_emplace({model, live, size}, live).first->second;
}

void Lanes::Forget(const LoadedModel* model) {
  std::erase_if(lanes_, [&](const auto& at) { return std::get<0>(at.first) == model; });
}

void Lanes::Wake(Lane& lane) {
  Group& group = groups_[lane.live];
  if (std::ranges::contains(group.busy, &lane)) return;
  if (group.busy.empty()) group.spent = std::max(group.spent, clock_);
  lane.spent = std::max(lane.spent, group.clock);
  group.busy.push_back(&lane);
}

Lane* Lanes::Next() {
  if (idle()) return nullptr;
  auto& [others, live] = groups_;
  const bool lives = others.busy.empty() || (!live.busy.empty() && live.spent <= others.spent);
  Group& group = groups_[lives];
  Lane* lane = std::ranges::min(group.busy, {}, &Lane::spent);
  clock_ = group.spent;
  group.clock = lane->spent;
  return lane;
}

void Lanes::DropIdle(Group& group) {
  std::erase_if(group.busy, [](Lane* lane) { return lane->waiting.empty() && !lane->running; });
}

void Lanes::Charge(Lane& lane, Seconds time) {
  lane.spent += time;
  groups_[lane.live].spent += time;
  DropIdle(groups_[lane.live]);
}

Jobs Lanes::TakeAbandoned() {
  Jobs abandoned;
  for (Group& group : groups_) {
    for (Lane* lane : group.busy) lane->waiting.TakeAbandoned(abandoned);
    DropIdle(group);
  }
  return abandoned;
}

bool Lanes::HasPausedBatch() const {
  return std::ranges::any_of(groups_, [](const Group& group) {
    return std::ranges::any_of(group.busy, [](Lane* lane) { return lane->running != nullptr; });
  });
}

}  // namespace rondo
