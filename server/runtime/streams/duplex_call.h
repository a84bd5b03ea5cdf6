// The flow of one bidirectional call: when it reads, when it writes, and when it ends.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/result.h"

namespace rondo {

// One read and one write are under way at most. It reads no further while it holds a window's worth
// of messages, or of their bytes. Once it has stopped reading, it ends when it holds none.
//
// Any thread may call it. The virtual functions are called with its lock held, so none may call it
// back at once.
class DuplexCall {
 public:
  static constexpr size_t kWindowMessages = 256;
  static constexpr int64_t kWindowBytes = int64_t{8} << 20;

  virtual ~DuplexCall() = default;

  void Start();
  void EndInput();
  void Written();
  // In place of that, from within the write itself.
  void WrittenAtOnce() { writing_ = false; }
  // The client has gone: what has not run yet is dropped.
  void Cancel();
  // Reads no more, and ends with that error after the replies to what it has read.
  void Refuse(Error error);

 protected:
  // The messages whose replies are not written yet.
  struct Held {
    size_t messages = 0;
    int64_t bytes = 0;
  };

  // Runs `change` under the lock, and then whatever it has made possible.
  void Update(const auto& change) {
    const std::scoped_lock lock(mutex_);
    if (finished_) return;
    change();
    Advance();
  }
  // Waits for any update that another thread is in.
  void AwaitUpdate() { const std::scoped_lock lock(mutex_); }

  // Whether it will send no more replies. This needs no lock.
  bool aborted() const { return aborted_; }

  // These four are for use within an update.
  bool open() const { return open_; }
  void NoteRead() { reading_ = false; }
  // Reads no more, and ends with that status after the replies.
  void Close(Status ending);
  // Ends with that error, and sends no more replies.
  void Abort(Error error);

 private:
  // Starts whatever work can start now.
  virtual void BeginWork() {}
  virtual Held held() const = 0;
  virtual bool HasReply() const = 0;
  // Asks for one call of NoteRead or of EndInput.
  virtual void ReadRequest() = 0;
  // Asks for one call of Written.
  virtual void WriteReply() = 0;
  // Forgets the first reply, which has been written or never will be.
  virtual void PopReply() = 0;
  // The last call, with no write under way.
  virtual void End(const Status& status) = 0;

  void Advance();

  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;  // Guards all below, and a derived class's own state.
  Status ending_;
  bool open_ = true, reading_ = false, writing_ = false, finished_ = false;
};

}  // namespace rondo
