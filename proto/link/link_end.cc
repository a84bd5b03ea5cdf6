#include "proto/link/link_end.h"

#include <utility>

#include "proto/link/poller.h"

namespace rondo::link {
namespace {

constexpr int kPiecesInTurn = 8;

}  // namespace

LinkEnd::LinkEnd(std::span<char> block, Side side, int doorbell, std::function<void()> ring)
    : doorbell_(doorbell), rings_(block, side, std::move(ring)), poller_(Poller::LeastBusy(side)) {}

bool LinkEnd::Start() { return poller_.Add(shared_from_this()); }

bool LinkEnd::Write(Frame frame) {
  if (writer_.Write(std::move(frame))) return true;
  poller_.Wake();
  return false;
}

void LinkEnd::Post(Task task) {
  Poller& poller = poller_;  // The task may end this link.
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    has_tasks_ = true;
  }
  poller.Wake();
}

void LinkEnd::Defer(Task task) { poller_.Defer(std::move(task)); }

void LinkEnd::ReadSome() {
  for (int count = 0; count < kPiecesInTurn && !closed_; ++count) {
    const std::optional<Piece> piece = reader_.Next();
    if (!piece && !reader_.broken()) return;
    if (!piece || !Take(*piece)) return Close();
    reader_.Release(*piece);
  }
}

void LinkEnd::Close() {
  if (std::exchange(closed_, true)) return;
  OnClosed();
  writer_.Close();
}

void LinkEnd::Work() {
  if (has_tasks_) {
    std::unique_lock lock(mutex_);
    std::vector<Task> tasks = std::exchange(tasks_, {});
    has_tasks_ = false;
    lock.unlock();
    for (Task& task : tasks) task();
  }
  if (!writer_.Flush()) Close();
  ReadSome();
}

}  // namespace rondo::link
