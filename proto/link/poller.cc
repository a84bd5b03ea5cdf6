#include "proto/link/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

#include "proto/link/spinners.h"

namespace rondo::link {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

// Longer than a lone step, so that neither side sleeps between one and the next.
constexpr std::chrono::microseconds kSpin(100);
// A busy thread needs no doorbell, but a socket's end also comes that way.
constexpr milliseconds kTendPeriod(50), kLongestSleep(1000);
constexpr milliseconds kLongestTask(20);
constexpr int kMostThreads = 16, kClientEighths = 2, kServerEighths = 3;

Spinners spinners;

bool Detach(void (Poller::*function)(), Poller* poller) try {
  std::thread(function, poller).detach();
  return true;
} catch (const std::system_error&) {
  return false;
}

// By edges, so an eventfd is never read. Its client could make a read wait.
bool Watch(const Descriptor& events, int file, LinkEnd* link) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = link}};
  return epoll_ctl(events.get(), EPOLL_CTL_ADD, file, &event) == 0;
}

}  // namespace

// Both sides and the client's own threads share the processors.
Poller& Poller::LeastBusy(Side side) {
  const auto make = [](int eighths) {
    return new std::vector<Poller>(std::clamp(Processors() * eighths / 8, 1, kMostThreads));
  };
  static const std::array by_side = {make(kClientEighths), make(kServerEighths)};
  std::vector<Poller>& all = *by_side[std::to_underlying(side)];
  return *std::ranges::min_element(all, {}, [](const Poller& one) { return one.load_.load(); });
}

bool Poller::OpenFiles() {
  if (events_) return true;
  Descriptor events(epoll_create1(EPOLL_CLOEXEC)), alarm(eventfd(0, EFD_CLOEXEC));
  if (!Watch(events, alarm.get(), nullptr)) return false;
  events_ = std::move(events);
  alarm_ = std::move(alarm);
  return true;
}

bool Poller::Add(std::shared_ptr<LinkEnd> link) {
  const std::scoped_lock lock(mutex_);
  if (!OpenFiles()) return false;
  running_ = running_ || Detach(&Poller::Run, this);
  if (!running_ || !Watch(events_, link->doorbell_, link.get())) return false;
  added_.push_back(std::move(link));
  ++load_;
  has_added_ = true;
  Wake();
  return true;
}

void Poller::Wake() {
  if (asleep_ && asleep_.exchange(false)) eventfd_write(alarm_.get(), 1);
}

void Poller::Defer(LinkEnd::Task task) {
  deferred_.push_back(std::move(task));
  if (!has_spare_ && !has_spare_.exchange(true) && !Detach(&Poller::StandBy, this))
    has_spare_ = false;
}

bool Poller::RunDeferred() {
  while (!deferred_.empty()) {
    LinkEnd::Task task = std::move(deferred_.front());
    deferred_.pop_front();
    uint64_t own = ++turn_;
    std::exchange(task, nullptr)();
    if (!turn_.compare_exchange_strong(own, own + 1)) return false;
  }
  return true;
}

void Poller::StandBy() {
  for (uint64_t seen = turn_;; seen = turn_) {
    std::this_thread::sleep_for(kLongestTask);
    if (seen % 2 == 1 && turn_.compare_exchange_strong(seen, seen + 1)) break;
    const std::scoped_lock lock(mutex_);
    if (running_) continue;
    has_spare_ = false;
    return;
  }
  if (!Detach(&Poller::StandBy, this)) has_spare_ = false;
  Run();
}

bool Poller::UpdateLinks() {
  std::erase_if(links_, [&](const std::shared_ptr<LinkEnd>& link) {
    if (!link->closed() || link->HasStreams()) return false;
    epoll_ctl(events_.get(), EPOLL_CTL_DEL, link->doorbell_, nullptr);
    --load_;
    return true;
  });
  if (!links_.empty() && !has_added_) return true;
  const std::scoped_lock lock(mutex_);
  std::ranges::move(std::exchange(added_, {}), std::back_inserter(links_));
  has_added_ = false;
  return running_ = !links_.empty();
}

bool Poller::HasWork() const {
  return has_added_ || !deferred_.empty() || std::ranges::any_of(links_, &LinkEnd::HasWork);
}

void Poller::AnswerDoorbells(milliseconds patience) {
  std::array<epoll_event, 64> events;
  const int count =
      epoll_wait(events_.get(), events.data(), events.size(), static_cast<int>(patience.count()));
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    if (event.data.ptr != nullptr) static_cast<LinkEnd*>(event.data.ptr)->OnDoorbell();
  }
}

void Poller::Sleep() {
  asleep_ = true;
  for (const auto& link : links_) link->rings_.SetAsleep(true);
  if (!HasWork()) AnswerDoorbells(kLongestSleep);
  asleep_ = false;
  for (const auto& link : links_) link->rings_.SetAsleep(false);
}

void Poller::Run() {
  for (steady_clock::time_point tended; RunDeferred() && UpdateLinks();) {
    bool worked = false;
    for (const auto& link : links_) {
      if (!link->HasWork()) continue;
      link->Work();
      worked = true;
    }
    if (const auto now = steady_clock::now(); now - tended > kTendPeriod) {
      tended = now;
      AnswerDoorbells({});
      for (const auto& link : links_) link->Tend(now);
    } else if (!worked && !spinners.SpinUntil([&] { return HasWork(); }, kSpin)) {
      Sleep();
    }
  }
}

}  // namespace rondo::link
