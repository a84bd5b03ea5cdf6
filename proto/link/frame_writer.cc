#include "proto/link/frame_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/spin.h"
#include "proto/link/spinners.h"

namespace rondo::link {
namespace {

// Of what any thread writes itself, and of one turn of the link's own.
constexpr size_t kMostBytesAtOnce = 1 << 20;
// Another writer holds the lock for the time of a copy, which is less than that of a wake-up.
constexpr std::chrono::microseconds kLockSpin(30);

size_t SizeOf(const Frame& frame) { return sizeof(FrameHeader) + frame.header.length; }

void CopyTo(Frame& frame, char* to) {
  std::memcpy(to, &frame.header, sizeof(FrameHeader));
  if (frame.fill) frame.fill(to + sizeof(FrameHeader));
}

std::unique_ptr<char[]> Staged(Frame& frame) {
  auto bytes = std::make_unique_for_overwrite<char[]>(SizeOf(frame));
  CopyTo(frame, bytes.get());
  return bytes;
}

}  // namespace

std::unique_lock<std::mutex> FrameWriter::Lock() {
  return LockBriefly(mutex_, HostCanSpin() ? kLockSpin : std::chrono::microseconds());
}

bool FrameWriter::LookForRoom() {
  const uint64_t read = rings_.out.read;
  if (read - read_ > written_ - read_) return false;
  read_ = read;
  return true;
}

void FrameWriter::Put(std::string_view bytes) {
  const std::span<char> ring = rings_.out.bytes;
  while (!bytes.empty()) {
    const std::span<char> rest = ring.subspan(written_ & (ring.size() - 1));
    const size_t copied = bytes.copy(rest.data(), rest.size());
    bytes.remove_prefix(copied);
    written_ += copied;
  }
}

void FrameWriter::PutWhole(Frame& frame) {
  const std::span<char> ring = rings_.out.bytes;
  const std::span<char> rest = ring.subspan(written_ & (ring.size() - 1));
  if (SizeOf(frame) > rest.size()) return Put({Staged(frame).get(), SizeOf(frame)});
  CopyTo(frame, rest.data());
  written_ += SizeOf(frame);
}

bool FrameWriter::PutSome(Frame& frame) {
  const size_t most = std::min(room(), kMostBytesAtOnce);
  if (!staged_ && SizeOf(frame) <= most) {
    PutWhole(frame);
    return true;
  }
  if (!staged_) {
    staged_ = Staged(frame);
    unsent_ = {staged_.get(), SizeOf(frame)};
  }
  const std::string_view piece = unsent_.substr(0, most);
  Put(piece);
  unsent_.remove_prefix(piece.size());
  if (unsent_.empty()) staged_.reset();
  return !staged_;
}

bool FrameWriter::Write(Frame frame) {
  std::unique_lock lock = Lock();
  if (closed_) return true;
  const size_t size = SizeOf(frame);
  if (!backlog_.empty() || size > kMostBytesAtOnce ||
      (size > room() && (!LookForRoom() || size > room()))) {
    backlog_.push_back(std::move(frame));
    has_backlog_ = true;
    return false;
  }
  PutWhole(frame);
  rings_.out.written = written_;
  lock.unlock();
  rings_.Notify();
  return true;
}

bool FrameWriter::CanFlush() const {
  return has_backlog_ && written_ - rings_.out.read != rings_.out.bytes.size();
}

bool FrameWriter::Flush() {
  if (!has_backlog_) return true;
  const uint64_t end = written_ + kMostBytesAtOnce;
  for (bool more = true; more;) {
    if (!LookForRoom()) return false;
    if (room() == 0) break;
    std::unique_lock lock = Lock();
    Frame& first = backlog_.front();
    lock.unlock();
    const bool whole = PutSome(first);
    rings_.out.written = written_;
    rings_.Notify();
    if (!whole) break;
    Frame done = std::move(first);
    lock = Lock();
    backlog_.pop_front();
    has_backlog_ = !backlog_.empty();
    more = has_backlog_ && written_ < end;
    lock.unlock();
    if (done.written) done.written();
  }
  return true;
}

void FrameWriter::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  has_backlog_ = false;
  std::deque<Frame> dropped = std::exchange(backlog_, {});
  staged_.reset();
  lock.unlock();
  for (Frame& frame : dropped) {
    if (frame.written) frame.written();
  }
}

}  // namespace rondo::link
