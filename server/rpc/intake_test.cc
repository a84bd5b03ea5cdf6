#include "server/rpc/intake.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <list>
#include <memory>
#include <vector>

#include "base/format.h"

namespace rondo {
namespace {

constexpr int64_t kMiB = 1 << 20, kLimit = 64 * kMiB;

class IntakeTest : public testing::Test {
 protected:
  ~IntakeTest() override { munmap(buffers_, buffer_bytes_); }

  // Stands for what gRPC really holds.
  void HoldBuffers(int64_t bytes) {
    buffer_bytes_ = bytes;
    buffers_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    ASSERT_NE(buffers_, MAP_FAILED);
  }

  void Open(int connections, int calls_each) {
    for (int connection = 0; connection < connections; ++connection) {
      const int64_t number = peers_.emplace_back(intake_.Connect(std::nullopt))->number();
      for (int call = 0; call < calls_each; ++call) {
        readers_.emplace_back(intake_, Format("/{}", number), Intake::Reader::Kind::kUnary,
                              [this](const Error& /*error*/) { ++refused_; });
      }
    }
  }

  // On each connection, whether or not its calls are refused.
  void Receive(int64_t bytes) {
    for (; bytes > 0; bytes -= kMiB) {
      for (const std::shared_ptr<Intake::Peer>& peer : peers_) {
        if (intake_.NoteReceived(*peer, kMiB)) intake_.Shed();
      }
    }
  }

  Intake intake_{kLimit};
  std::vector<std::shared_ptr<Intake::Peer>> peers_;
  std::list<Intake::Reader> readers_;
  int refused_ = 0;
  void* buffers_ = nullptr;
  int64_t buffer_bytes_ = 0;
};

TEST_F(IntakeTest, OfUploadsOnManyConnectionsOneArrives) {
  HoldBuffers(kLimit / 2);
  Open(24, 1);
  Receive(kLimit / 2);
  EXPECT_EQ(refused_, 23);
}

TEST_F(IntakeTest, OfUploadsOnOneConnectionOneArrives) {
  HoldBuffers(kLimit / 2);
  Open(1, 24);
  Receive(24 * kLimit / 2);
  EXPECT_EQ(refused_, 23);
}

TEST_F(IntakeTest, ALoneMessageThatNeverEndsIsRefused) {
  HoldBuffers(3 * kLimit / 2);
  Open(1, 1);
  Receive(kLimit);
  EXPECT_EQ(refused_, 0);
  Receive(kLimit / 2 + 2 * kMiB);
  EXPECT_EQ(refused_, 1);
}

}  // namespace
}  // namespace rondo
