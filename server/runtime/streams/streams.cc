#include "server/runtime/streams/streams.h"

namespace rondo {

std::shared_ptr<Stream> Streams::Open(Stream::Transport& transport, Quota* quota) {
  auto stream = std::make_shared<Stream>(runtime_, options_, transport, quota);
  std::unique_lock lock(mutex_);
  open_.insert(stream);
  const bool late = handing_over_;
  lock.unlock();
  if (late) stream->HandOver();
  return stream;
}

void Streams::Close(const std::shared_ptr<Stream>& stream) {
  const std::scoped_lock lock(mutex_);
  open_.erase(stream);
}

int64_t Streams::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(open_);
}

std::vector<std::shared_ptr<Stream>> Streams::All() const {
  const std::scoped_lock lock(mutex_);
  return {open_.begin(), open_.end()};
}

void Streams::ExpireIdle() {
  for (const std::shared_ptr<Stream>& stream : All()) stream->ExpireIdle();
}

void Streams::HandOver() {
  {
    const std::scoped_lock lock(mutex_);
    handing_over_ = true;
  }
  for (const std::shared_ptr<Stream>& stream : All()) stream->HandOver();
}

}  // namespace rondo
