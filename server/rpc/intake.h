// Bounds the bytes that gRPC holds of messages that have not all arrived.
//
// gRPC shows a message only once it is whole, and reads any number of them at once. So the bytes
// are counted where they leave the socket, and taken off where a call gets its message. Past the
// limit, calls of the connection that holds the most are refused. Until those have ended, the
// connections that hold much are not read, so they cannot outrun the refusals.
//
// The limit has room for two of the largest messages. One half is kept for the unary call that is
// furthest along, so that of any number that come together, one arrives.
//
// A whole message is held twice while it is parsed. So large ones take turns, and count as arriving
// until theirs has come.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"

namespace rondo {

// Any thread may call it. It outlives its readers.
class Intake {
 public:
  class Reader;

  // One connection.
  class Peer {
   public:
    // No other connection ever has it.
    int64_t number() const { return number_; }
    // Of the client's process, where that was asked for and is known.
    std::optional<uid_t> user() const { return user_; }

   private:
    friend class Intake;
    friend class Reader;

    int64_t number_ = 0;
    std::optional<uid_t> user_;
    std::atomic<int64_t> received_ = 0, unread_ = 0;
    std::mutex mutex_;            // Guards the one below.
    std::list<Reader*> readers_;  // The newest first.
  };

  // To parse a message. It lasts until gRPC's copy of that has gone.
  class Turn {
   public:
    Turn() = default;
    // A large message waits while others have theirs, and half the limit would not hold them all.
    Turn(Intake& intake, int64_t bytes);
    Turn(Turn&& other) noexcept
        : intake_(std::exchange(other.intake_, nullptr)), bytes_(other.bytes_) {}
    Turn& operator=(Turn&&) = delete;
    ~Turn();

   private:
    Intake* intake_ = nullptr;  // Null for a small one.
    int64_t bytes_ = 0;
  };

  // A call that may be receiving. Until its destructor returns, `refuse` may be called, once,
  // and after it `cancel`, which is for a call that cannot end while its client reads nothing.
  class Reader {
   public:
    enum class Kind : uint8_t { kUnary, kStream };

    // `peer` is as gRPC writes it, and ends in a slash and the connection's number.
    Reader(Intake& intake, std::string_view peer, Kind kind, std::function<void(Error)> refuse,
           std::function<void()> cancel = nullptr);
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader();

    // The caller holds no lock, since it may wait.
    Turn NoteMessage(int64_t bytes);
    // In place of that, for a link, which knows just what it holds.
    void NoteFreed(int64_t bytes) { intake_.TakeOff(*peer_, bytes); }

   private:
    friend class Intake;

    // The most that gRPC can have received for it since its last message.
    int64_t MostHeld() const { return peer_->received_ - received_before_; }

    Intake& intake_;
    std::shared_ptr<Peer> peer_;
    Kind kind_;
    std::function<void(Error)> refuse_;
    std::function<void()> cancel_;
    std::atomic<int64_t> received_before_;
    // The peer's lock guards these two.
    int64_t refused_bytes_ = 0;  // Its part of the intake's.
    int64_t excused_bytes_ = 0;  // What its connection has had too much while it was spared.
    std::list<Reader*>::iterator place_;
  };

  explicit Intake(int64_t limit);

  std::shared_ptr<Peer> Connect(std::optional<uid_t> user);
  // `peer` is as for a reader. One that has closed gives a blank.
  std::shared_ptr<Peer> Find(std::string_view peer);
  void Disconnect(Peer& peer);
  // Returns whether the connection is to call Shed before it reads more, and to wait while it
  // IsCrowded.
  bool NoteReceived(Peer& peer, int64_t bytes);
  // The caller holds no lock.
  void Shed();
  bool IsCrowded() const { return unread_ + refused_bytes_ > limit_; }

  int64_t limit() const { return limit_; }

 private:
  using Peers = std::vector<std::shared_ptr<Peer>>;

  struct Spared {
    const Peer* peer = nullptr;
    const Reader* reader = nullptr;  // It may have ended since.
  };

  static Spared FindFurthest(const Peers& peers);
  int64_t LimitNow() const;
  // The most memory that gRPC can hold, as the system measures it.
  int64_t MeasuredBytes() const;
  // Returns how many there were.
  int64_t TakeOff(Peer& peer, int64_t bytes);
  void Refuse(Peer& peer, const Reader* spared);
  // Returns false where the call's own message must be past the limit. Its peer's lock is held.
  bool Excuse(Reader& spared);
  static void CancelRefused(Peer& peer);

  const int64_t limit_;
  const int64_t uncounted_at_start_;
  std::atomic<int64_t> unread_ = 0, connections_ = 0;
  std::atomic<int64_t> refused_bytes_ = 0;  // Of the refused calls that have yet to end.
  std::mutex shedding_;
  std::condition_variable turn_ended_;
  std::mutex mutex_;  // Guards the three below.
  int64_t parsing_bytes_ = 0;
  std::map<int64_t, std::shared_ptr<Peer>> peers_;
  int64_t last_number_ = 0;
};

}  // namespace rondo
