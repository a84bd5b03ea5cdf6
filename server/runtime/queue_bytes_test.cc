#include "server/runtime/queue_bytes.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

namespace rondo {
namespace {

constexpr int64_t kMiB = 1 << 20;

// So many streams each leave replies of that size unread, until they are refused or have a window.
auto LeaveUnread(QueueBytes& queue, int streams, int64_t bytes) {
  std::vector<std::shared_ptr<QueueBytes::Lease>> held;
  for (int stream = 0; stream < streams; ++stream) {
    for (int64_t unwritten = 0; unwritten < 8 * kMiB; unwritten += bytes) {
      if (auto lease = *queue.Take(bytes, unwritten, /*idle=*/true)) held.push_back(lease);
    }
  }
  return held;
}

TEST(QueueBytesTest, UnreadRepliesOfAnySizeLeaveRoomForALiveStream) {
  for (const int64_t bytes : {kMiB / 16, kMiB, 4 * kMiB, 5 * kMiB}) {
    QueueBytes queue(256 * kMiB);
    const auto held = LeaveUnread(queue, 60, bytes);
    EXPECT_GE(queue.bytes(), 200 * kMiB) << bytes;
    EXPECT_LE(queue.bytes(), 256 * kMiB) << bytes;
    EXPECT_NE(*queue.Take(kMiB / 4, 0, /*idle=*/true), nullptr) << bytes;
  }
}

}  // namespace
}  // namespace rondo
