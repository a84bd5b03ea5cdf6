// Puts frames into a ring, in order.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "proto/link/rings.h"

namespace rondo::link {

struct Frame {
  FrameHeader header;
  // Writes the frame's bytes, and reads none of them. It is called once at most.
  std::move_only_function<void(char* to)> fill;
  // For a frame that has had to wait: once it is in the ring, or never will be. No lock is held.
  std::move_only_function<void()> written;
};

// A frame that finds no room waits unfilled in a backlog, which the link's own thread flushes.
class FrameWriter {
 public:
  explicit FrameWriter(const Rings& rings) : rings_(rings) {}

  // Any thread may call these two. Returns false where the frame waits. After Close it is dropped.
  bool Write(Frame frame);
  bool has_backlog() const { return has_backlog_; }

  // These three are for one thread.
  bool CanFlush() const;
  // Returns false for an impossible counter.
  bool Flush();
  void Close();

 private:
  std::unique_lock<std::mutex> Lock();
  // Returns false for an impossible counter.
  bool LookForRoom();
  size_t room() const { return rings_.out.bytes.size() - (written_ - read_); }
  void Put(std::string_view bytes);
  void PutWhole(Frame& frame);
  // Returns whether all of it is in the ring.
  bool PutSome(Frame& frame);

  const Rings& rings_;
  std::atomic<bool> has_backlog_ = false;
  std::mutex mutex_;  // Guards the two below, and the rest too while there is no backlog.
  std::deque<Frame> backlog_;
  bool closed_ = false;

  uint64_t written_ = 0, read_ = 0;
  std::unique_ptr<char[]> staged_;  // The first frame of the backlog, where it passes in pieces.
  std::string_view unsent_;         // Of that.
};

}  // namespace rondo::link
