// A thread that serves several links.
#pragma once

#include <atomic>
#include <chrono>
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

 private:
  // These two are called with the lock held.
  bool OpenFiles();
  bool StartThread();

  void Run();
  // Returns false where there are none, and the thread is to end.
  bool UpdateLinks();
  bool HasWork() const;
  void Sleep();
  void AnswerDoorbells(std::chrono::milliseconds patience);

  std::atomic<int> load_ = 0;
  std::atomic<bool> asleep_ = false, has_added_ = false;
  std::mutex mutex_;  // Guards the two below, and the opening of the files.
  std::vector<std::shared_ptr<LinkEnd>> added_;
  bool running_ = false;
  Descriptor events_, alarm_;
  std::vector<std::shared_ptr<LinkEnd>> links_;  // The thread's own.
};

}  // namespace rondo::link
