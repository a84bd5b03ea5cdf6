// What the client's and the server's ends of a link for streams have in common.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "proto/link/frame_reader.h"
#include "proto/link/frame_writer.h"

namespace rondo::link {

class Poller;

// One poller's thread serves it, and keeps it until it has closed and has no streams. That thread
// runs the tasks and the virtual functions.
class LinkEnd : public std::enable_shared_from_this<LinkEnd> {
 public:
  using Task = std::move_only_function<void()>;

  virtual ~LinkEnd() = default;

  // Any thread may call these three. Returns false where the system has no thread or file to spare.
  bool Start();
  // As FrameWriter::Write.
  bool Write(Frame frame);
  void Post(Task task);

 protected:
  // `doorbell` is a file that becomes ready when the other side rings. The rest is as for Rings.
  LinkEnd(std::span<char> block, Side side, int doorbell, std::function<void()> ring);

  bool has_backlog() const { return writer_.has_backlog(); }

  // These are for its own thread.
  bool closed() const { return closed_; }
  bool HasFrames() const { return !closed_ && reader_.HasMore(); }
  void ReadSome();
  void Close();
  // Runs a task soon that may block, as a caller's code does. If it does, another thread becomes
  // the link's own.
  void Defer(Task task);

 private:
  friend class Poller;

  // Returns false where the piece breaks the rules.
  virtual bool Take(const Piece& piece) = 0;
  virtual void OnDoorbell() {}
  // About once a second or more often.
  virtual void Tend(std::chrono::steady_clock::time_point /*now*/) {}
  virtual void OnClosed() = 0;
  virtual bool HasStreams() const = 0;

  bool HasWork() const { return has_tasks_ || HasFrames() || writer_.CanFlush(); }
  void Work();

  const int doorbell_;
  const Rings rings_;
  Poller& poller_;
  FrameReader reader_{rings_};
  bool closed_ = false;
  alignas(64) FrameWriter writer_{rings_};

  alignas(64) std::atomic<bool> has_tasks_ = false;
  std::mutex mutex_;  // Guards the one below.
  std::vector<Task> tasks_;
};

}  // namespace rondo::link
