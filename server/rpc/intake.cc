#include "server/rpc/intake.h"

#include <malloc.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <ranges>
#include <utility>
#include <vector>

#include "base/host_memory.h"
#include "base/kept_blocks.h"

namespace rondo {
namespace {

constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

// gRPC's buffers are among these.
int64_t UncountedBytes() { return ResidentBytes() - HostMemory::counted(); }

// malloc keeps what gRPC has freed in the arena of the thread that read it, so each arena could
// come to hold the whole limit. This gives that back where more than `most` has piled up.
void ReturnFreedBuffers(int64_t unread, int64_t most) {
  static std::mutex mutex;
  static int64_t least = kAll;  // Of the idle bytes, since the last time.
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return;
  const int64_t idle = UncountedBytes() - unread;
  least = std::min(least, idle);
  if (idle - least <= most) return;
  malloc_trim(0);
  least = UncountedBytes() - unread;
}

// Zero for a peer without one, as on the probes' port.
int64_t NumberOf(std::string_view peer) {
  int64_t number = 0;
  if (const size_t slash = peer.rfind('/'); slash != std::string_view::npos)
    std::from_chars(peer.data() + slash + 1, peer.data() + peer.size(), number);
  return number;
}

}  // namespace

Intake::Turn::Turn(Intake& intake, int64_t bytes) : bytes_(bytes) {
  if (bytes < HostMemory::kLargeBytes) return;
  intake_ = &intake;
  std::unique_lock lock(intake.mutex_);
  intake.turn_ended_.wait(lock, [&] {
    return intake.parsing_bytes_ == 0 || intake.parsing_bytes_ + bytes <= intake.limit_ / 2;
  });
  intake.parsing_bytes_ += bytes;
}

Intake::Turn::~Turn() {
  if (intake_ == nullptr) return;
  ReturnFreedBuffers(intake_->unread_, intake_->limit_ / 4);
  const std::scoped_lock lock(intake_->mutex_);
  intake_->parsing_bytes_ -= bytes_;
  intake_->turn_ended_.notify_all();
}

Intake::Reader::Reader(Intake& intake, std::string_view peer, Kind kind,
                       std::function<void(Error)> refuse, std::function<void()> cancel)
    : intake_(intake),
      peer_(intake.Find(peer)),
      kind_(kind),
      refuse_(std::move(refuse)),
      cancel_(std::move(cancel)),
      received_before_(peer_->received_.load()) {
  const std::scoped_lock lock(peer_->mutex_);
  place_ = peer_->readers_.insert(peer_->readers_.begin(), this);
}

Intake::Reader::~Reader() {
  const std::scoped_lock lock(peer_->mutex_);
  peer_->readers_.erase(place_);
  intake_.refused_bytes_ -= refused_bytes_;
}

// With more than headers, frames and encryption add, so that those do not pile up.
Intake::Turn Intake::Reader::NoteMessage(int64_t bytes) {
  Turn turn(intake_, bytes);
  intake_.TakeOff(*peer_, bytes + bytes / 64 + 1024);
  received_before_ = peer_->received_.load();
  return turn;
}

Intake::Intake(int64_t limit) : limit_(limit), uncounted_at_start_(UncountedBytes()) {}

std::shared_ptr<Intake::Peer> Intake::Connect(std::optional<uid_t> user) {
  ++connections_;
  const std::scoped_lock lock(mutex_);
  const auto peer = std::make_shared<Peer>();
  peer->user_ = user;
  peer->number_ = ++last_number_;
  return peers_[peer->number_] = peer;
}

void Intake::Disconnect(Peer& peer) {
  TakeOff(peer, kAll);
  --connections_;
  const std::scoped_lock lock(mutex_);
  peers_.erase(peer.number_);
}

std::shared_ptr<Intake::Peer> Intake::Find(std::string_view peer) {
  const int64_t number = NumberOf(peer);
  const std::scoped_lock lock(mutex_);
  const auto found = peers_.find(number);
  return found == peers_.end() ? std::make_shared<Peer>() : found->second;  // It has just closed.
}

// Uploads leave most of the memory's last part to small requests.
int64_t Intake::LimitNow() const {
  return HostMemory::HasRoom(HostMemory::kLargeBytes) ? limit_ : limit_ / 4;
}

int64_t Intake::MeasuredBytes() const { return UncountedBytes() - uncounted_at_start_; }

int64_t Intake::TakeOff(Peer& peer, int64_t bytes) {
  int64_t before = peer.unread_;
  while (!peer.unread_.compare_exchange_weak(before, before - std::min(before, bytes))) {
  }
  unread_ -= std::min(before, bytes);
  return std::min(before, bytes);
}

bool Intake::NoteReceived(Peer& peer, int64_t bytes) {
  constexpr int64_t kLarge = HostMemory::kLargeBytes;
  peer.received_ += bytes;
  unread_ += bytes;
  const int64_t own = peer.unread_ += bytes;
  // The connections that never wait cannot together hold more than the limit.
  if (IsCrowded()) return own >= kLarge || own * connections_ >= limit_;
  const bool grew = own / kLarge > (own - bytes) / kLarge;
  return grew && (unread_ > LimitNow() || HostMemory::IsFull());
}

Intake::Spared Intake::FindFurthest(const Peers& peers) {
  Spared furthest;
  int64_t most = 0;
  for (const auto& peer : peers) {
    const std::scoped_lock lock(peer->mutex_);
    // The oldest, which a refusal of the newer half leaves for last.
    const auto readers = peer->readers_ | std::views::reverse;
    const auto oldest = std::ranges::find_if(readers, [](const Reader* reader) {
      return reader->kind_ == Reader::Kind::kUnary && reader->refuse_;
    });
    if (oldest == readers.end()) continue;
    const int64_t held = std::min((*oldest)->MostHeld(), peer->unread_.load());
    if (furthest.reader != nullptr && held <= most) continue;
    furthest = {peer.get(), *oldest};
    most = held;
  }
  return furthest;
}

void Intake::Shed() {
  const std::scoped_lock turn(shedding_);
  std::unique_lock lock(mutex_);
  const auto peers = peers_ | std::views::values | std::ranges::to<std::vector>();
  lock.unlock();
  if (peers.empty()) return;
  Spared spared;
  const auto fullest = [&]() -> Peer& {
    return **std::ranges::max_element(peers, {}, [&](const auto& peer) {
      return peer->unread_ - (peer.get() == spared.peer ? limit_ / 2 : 0);
    });
  };
  if (HostMemory::IsFull()) {
    for (const auto& peer : peers) CancelRefused(*peer);
    if (Peer& most = fullest(); most.unread_ >= HostMemory::kLargeBytes) Refuse(most, nullptr);
  }
  const int64_t limit = LimitNow();
  if (unread_ <= limit) return;
  KeptBlocks::FreeAll();
  ReturnFreedBuffers(unread_, limit_ / 4);
  // What a call that failed had received was never taken off, so the count may be far too high.
  if (MeasuredBytes() < limit / 4) {
    for (const auto& peer : peers) TakeOff(*peer, peer->unread_ / 4);
    return;
  }
  if (limit == limit_) spared = FindFurthest(peers);
  // Only what is here now: a connection that comes meanwhile is not among these.
  const auto add = [](int64_t sum, const auto& peer) { return sum + peer->unread_; };
  while (std::ranges::fold_left(peers, int64_t{0}, add) > limit) Refuse(fullest(), spared.reader);
}

void Intake::CancelRefused(Peer& peer) {
  const std::scoped_lock lock(peer.mutex_);
  for (Reader* reader : peer.readers_) {
    if (!reader->refuse_ && reader->cancel_) std::exchange(reader->cancel_, nullptr)();
  }
}

// A message has half of the limit at most. The rest was on its way to refused calls, and gRPC has
// dropped it, unless it goes on coming and takes memory too.
bool Intake::Excuse(Reader& spared) {
  const int64_t excess = std::max<int64_t>(spared.peer_->unread_ - limit_ / 2, 0);
  spared.excused_bytes_ += excess;
  if (spared.excused_bytes_ > limit_ && MeasuredBytes() > limit_) return false;
  TakeOff(*spared.peer_, excess);
  return true;
}

// Which of its calls hold the bytes is not known, but one holds its share at least. Of those that
// can, the newer half goes, and streams go last.
void Intake::Refuse(Peer& peer, const Reader* spared) {
  const std::scoped_lock lock(peer.mutex_);
  const int64_t share = peer.unread_ / std::max<int64_t>(2 * std::ssize(peer.readers_), 1);
  for (const Reader::Kind kind : {Reader::Kind::kUnary, Reader::Kind::kStream}) {
    auto open = peer.readers_ | std::views::filter([&](const Reader* reader) {
                  return reader->kind_ == kind && reader->refuse_ && reader->MostHeld() >= share;
                });
    const auto readers = std::ranges::to<std::vector>(open);
    if (readers.empty()) continue;
    if (readers.front() == spared && Excuse(*readers.front())) return;
    const int64_t count = (std::ssize(readers) + 1) / 2;
    const int64_t each = TakeOff(peer, peer.unread_ / std::ssize(readers) * count) / count;
    // A stream's client resumes after this code.
    const Code code = kind == Reader::Kind::kUnary ? Code::kResourceExhausted : Code::kUnavailable;
    for (Reader* reader : readers | std::views::take(count)) {
      refused_bytes_ += reader->refused_bytes_ = each;
      std::exchange(reader->refuse_, nullptr)(
          {code, Format("the server is receiving more than it has room for, which is {} MiB at "
                        "most (--max-queue-bytes); retry later, with fewer large messages at once",
                        limit_ >> 20)});
    }
    return;
  }
  TakeOff(peer, kAll);  // With no call that can hold them, gRPC has dropped those bytes.
}

}  // namespace rondo
