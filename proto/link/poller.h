// A thread that serves several links.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "files/descriptor.h"
#include "proto/link/link_end.h"

namespace rondo::link {

// A process has a few for each side, and never destroys them. The thread runs only while
// there are links. Any thread may call it.
class Poller {
 public:
  static Poller& LeastBusy(Side side);

  bool Add(std::shared_ptr<LinkEnd> link);
  // After a sequentially consistent store that gives a link work.
  void Wake();
  // As LinkEnd's.
  void Defer(LinkEnd::Task task);

 private:
  // The lock is held.
  bool OpenFiles();

  void Run();
  // Returns false where another thread has taken over meanwhile.
  bool RunDeferred();
  // A spare thread, which takes over from one that stays in a deferred task.
  void StandBy();
  // Returns false where there are none, and the thread is to end.
  bool UpdateLinks();
  bool HasWork() const;
  void Sleep();
  void AnswerDoorbells(std::chrono::milliseconds patience);

  std::atomic<int> load_ = 0;
  std::atomic<bool> asleep_ = false, has_added_ = false;
  std::atomic<bool> has_spare_ = false;
  std::atomic<uint64_t> turn_ = 0;  // Odd during a deferred task. Whoever makes it even goes on.
  std::mutex mutex_;                // Guards the two below, and the opening of the files.
  std::vector<std::shared_ptr<LinkEnd>> added_;
  bool running_ = false;
  Descriptor events_, alarm_;
  // These are the thread's own.
  std::vector<std::shared_ptr<LinkEnd>> links_;
  std::deque<LinkEnd::Task> deferred_;
};

}  // namespace rondo::link
