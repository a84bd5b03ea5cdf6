#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "proto/link/frame_reader.h"
#include "proto/link/frame_writer.h"

namespace rondo::link {
namespace {

class FramesTest : public testing::Test {
 protected:
  bool Write(uint32_t stream, const std::string& bytes) {
    return writer_.Write({{stream, Kind::kMessage, static_cast<uint32_t>(bytes.size())},
                          [bytes](char* to) { bytes.copy(to, bytes.size()); },
                          [this] { ++waited_; }});
  }

  bool ReadPiece() {
    const std::optional<Piece> piece = reader_.Next();
    if (!piece) return false;
    if (piece->first()) read_.emplace_back();
    EXPECT_EQ(piece->header.stream, read_.size());
    read_.back() += piece->bytes;
    reader_.Release(*piece);
    return true;
  }

  std::vector<char> block_ = std::vector<char>(kCounterBytes + 2 * kLeastRingBytes);
  int client_rung_ = 0, server_rung_ = 0, waited_ = 0;
  Rings client_{block_, Side::kClient, [this] { ++server_rung_; }};
  Rings server_{block_, Side::kServer, [this] { ++client_rung_; }};
  FrameWriter writer_{client_};
  FrameReader reader_{server_};
  std::vector<std::string> read_;
};

TEST_F(FramesTest, FramesOfAnySizeArriveWholeAndInOrder) {
  std::mt19937 random(1);
  std::vector<std::string> sent;
  int waiting = 0;
  while (sent.size() < 2000) {
    std::string& bytes = sent.emplace_back(random() % (1 << random() % 18), '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    waiting += Write(sent.size(), bytes) ? 0 : 1;
    for (size_t count = random() % 4; count > 0; --count) ReadPiece();
    ASSERT_TRUE(writer_.Flush());
  }
  while (ReadPiece() || writer_.CanFlush()) ASSERT_TRUE(writer_.Flush());
  EXPECT_TRUE(read_ == sent);
  EXPECT_GT(waiting, 0);
  EXPECT_EQ(waited_, waiting);
  EXPECT_FALSE(reader_.HasMore());
}

TEST_F(FramesTest, OnlyASleeperIsRungAndOnlyOnce) {
  Write(1, "a");
  EXPECT_EQ(server_rung_, 0);
  server_.SetAsleep(true);
  Write(2, "b");
  Write(3, "c");
  EXPECT_EQ(server_rung_, 1);
}

TEST_F(FramesTest, AWriterThatWaitsForRoomIsRung) {
  EXPECT_FALSE(Write(1, std::string(3 * kLeastRingBytes, 'x')));
  ASSERT_TRUE(writer_.Flush());
  EXPECT_FALSE(writer_.CanFlush());
  client_.SetAsleep(true);
  ReadPiece();
  EXPECT_EQ(client_rung_, 1);
  EXPECT_TRUE(writer_.CanFlush());
}

TEST_F(FramesTest, AReaderRefusesACounterPastTheRing) {
  client_.out.written = kLeastRingBytes + 1;
  EXPECT_FALSE(ReadPiece());
  EXPECT_TRUE(reader_.broken());
}

TEST_F(FramesTest, AReaderRefusesACounterThatGoesBack) {
  Write(1, "a");
  Write(2, "b");
  EXPECT_TRUE(ReadPiece());
  --client_.out.written;
  EXPECT_FALSE(ReadPiece());
  EXPECT_TRUE(reader_.broken());
}

TEST_F(FramesTest, AWriterRefusesACounterPastWhatItWrote) {
  Write(1, std::string(kLeastRingBytes, 'x'));
  server_.in.read = 1;
  EXPECT_TRUE(writer_.CanFlush());
  EXPECT_FALSE(writer_.Flush());
  writer_.Close();
  EXPECT_EQ(waited_, 1);
}

}  // namespace
}  // namespace rondo::link
