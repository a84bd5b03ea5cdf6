// Holds the hand-written reader and writer to Protobuf's own.
#include "server/rpc/stream_wire.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <gtest/gtest.h>

#include <random>

#include "proto/translate.h"
#include "server/rpc/plain_request.h"
#include "server/rpc/stream_buffers.h"

namespace rondo {
namespace {

std::string InOrder(const google::protobuf::MessageLite& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    EXPECT_TRUE(message.SerializeToCodedStream(&coded));
  }
  return bytes;
}

std::string BytesOf(const grpc::ByteBuffer& buffer) {
  grpc::Slice slice;
  EXPECT_TRUE(buffer.DumpToSingleSlice(&slice).ok());
  return {slice.begin(), slice.end()};
}

// An empty part is as good as none.
std::string Normalized(v1::StreamRequest request) {
  request.mutable_opens();
  request.mutable_chunks();
  return InOrder(request);
}

std::string Normalized(const StreamMessage& read) {
  v1::StreamRequest request;
  const auto fill = [](auto* to, const auto& from) { to->Assign(from.begin(), from.end()); };
  request.set_model(read.model);
  fill(request.mutable_opens()->mutable_ids(), read.opens);
  fill(request.mutable_resets(), read.resets);
  fill(request.mutable_chunks()->mutable_ids(), read.chunks);
  fill(request.mutable_chunks()->mutable_positions(), read.positions);
  fill(request.mutable_chunks()->mutable_lengths(), read.lengths);
  fill(request.mutable_exports(), read.exports);
  fill(request.mutable_closes(), read.closes);
  if (read.x) *request.mutable_chunks()->mutable_x() = CopyToProto(*read.x);
  return Normalized(request);
}

class StreamWireTest : public ::testing::Test {
 protected:
  int64_t Below(size_t count) { return static_cast<int64_t>(random_() % count); }
  bool Maybe() { return Below(2) == 0; }
  // Of any length on the wire.
  int64_t Number() { return Below(4) == 0 ? 0 : static_cast<int64_t>(random_() >> Below(64)); }

  Tensor AnyTensor(int64_t most = 3) {
    const std::array types = {DType::kF32, DType::kF16, DType::kI64};
    Shape shape(Below(3));
    for (int64_t& size : shape) size = Below(most + 1);
    Tensor tensor = Tensor::Zeros(types[Below(3)], shape);
    for (size_t at = 0; at < tensor.bytes.size(); at += 1 + at / 8)
      tensor.bytes[at] = static_cast<char>(random_());
    return tensor;
  }

  v1::StreamRequest PlainRequest(int64_t most = 3) {
    v1::StreamRequest request;
    const auto fill = [&](auto* list) {
      for (int64_t count = Below(4); count > 0; --count) list->Add(Number());
    };
    if (Maybe()) request.set_model("speech");
    if (Maybe()) fill(request.mutable_opens()->mutable_ids());
    for (auto* ids :
         {request.mutable_resets(), request.mutable_exports(), request.mutable_closes()})
      fill(ids);
    if (Below(8) == 0) return request;
    v1::Chunks& chunks = *request.mutable_chunks();
    fill(chunks.mutable_ids());
    fill(chunks.mutable_positions());
    fill(chunks.mutable_lengths());
    if (Below(8) > 0) *chunks.mutable_x() = ToProto(AnyTensor(most));
    return request;
  }

  std::mt19937_64 random_;
};

TEST_F(StreamWireTest, APlainRequestIsReadAsProtobufReadsItWithNoCopyOfX) {
  for (int round = 0; round < 1000; ++round) {
    const v1::StreamRequest request = PlainRequest();
    const std::string bytes = request.SerializeAsString();
    const StreamMessage read = ReadStreamMessage(bytes, nullptr, {});
    ASSERT_TRUE(ReadPlainRequest(bytes, nullptr));
    ASSERT_EQ(Normalized(read), Normalized(request));
    EXPECT_EQ(read.bytes, bytes.size());
    if (!read.x || read.x->bytes.empty()) continue;
    EXPECT_TRUE(read.x->bytes.begin() > bytes.data() && read.x->bytes.begin() <= &bytes.back());
  }
}

TEST_F(StreamWireTest, DamagedBytesAreReadAsProtobufReadsThemOrLeftToIt) {
  int plain = 0, others = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string bytes = PlainRequest().SerializeAsString() + (Below(8) == 0 ? "\x32\x01\x07" : "");
    for (int64_t changes = 1 + Below(2); changes > 0 && !bytes.empty(); --changes) {
      const int64_t at = Below(bytes.size()), kind = Below(8);
      if (kind == 0) {
        bytes.resize(at);
      } else if (kind == 1) {  // The same number, in more bytes.
        bytes[at] = static_cast<char>(bytes[at] | 0x80);
        bytes.insert(at + 1, std::string(Below(10), '\x80') + '\0');
      } else {
        bytes[at] = static_cast<char>(bytes[at] ^ (1 << Below(8)));
      }
    }
    const std::optional<StreamMessage> read = ReadPlainRequest(bytes, nullptr);
    ++(read ? plain : others);
    if (!read) continue;
    v1::StreamRequest request;
    ASSERT_TRUE(request.ParseFromString(bytes));
    ASSERT_EQ(Normalized(*read), Normalized(request));
    ASSERT_TRUE(!read->x || ViewOf("x", request.chunks().x()));
  }
  EXPECT_GT(plain, 2000);
  EXPECT_GT(others, 2000);
}

TEST_F(StreamWireTest, AnyOtherRequestGoesToProtobuf) {
  const std::string twice = "\x32\x01\x07\x32\x01\x08";
  EXPECT_TRUE(std::ranges::equal(ReadStreamMessage(twice, nullptr, {}).exports, std::array{7, 8}));
  EXPECT_EQ(ReadStreamMessage("\x32\x02\x07", nullptr, {}).readable.error_or(Error()).message,
            "the message is no rondo.v1.StreamRequest");
}

TEST_F(StreamWireTest, ABufferIsReadInAnyPieces) {
  for (int round = 0; round < 100; ++round) {
    const v1::StreamRequest request = PlainRequest(200);
    const std::string bytes = request.SerializeAsString();
    const size_t cut = Maybe() ? bytes.size() : Below(bytes.size() + 1);
    std::vector<grpc::Slice> slices = {bytes.substr(0, cut)};
    if (cut < bytes.size()) slices.emplace_back(bytes.substr(cut));
    grpc::ByteBuffer buffer(slices.data(), slices.size());
    slices.clear();
    ASSERT_EQ(Normalized(ReadStreamMessage(buffer, {})), Normalized(request));
  }
}

void Fill(const Error& error, v1::Error& message) {
  message.set_code(std::to_underlying(error.code));
  message.set_message(error.message);
}

void Fill(const Snapshot& snapshot, v1::Snapshot& message) {
  message.set_format(snapshot.format);
  message.set_model(snapshot.model);
  message.set_model_version(snapshot.model_version);
  message.set_model_hash(snapshot.model_hash);
  message.set_position(snapshot.position);
  for (const TensorView& tensor : snapshot.state) *message.add_state() = CopyToProto(tensor);
  if (snapshot.remainder) *message.mutable_remainder() = CopyToProto(*snapshot.remainder);
  if (!snapshot.config) return;
  message.set_config(*snapshot.config);
  message.set_frame(snapshot.frame);
  message.set_sample_rate(snapshot.sample_rate);
  message.set_samples(snapshot.samples);
}

v1::StreamResponse ResponseOf(const StreamReply& reply) {
  v1::StreamResponse message;
  if (!reply.accepted) Fill(reply.accepted.error(), *message.mutable_refusal());
  if (reply.y) *message.mutable_y() = ToProto(*reply.y);
  ToProto(reply.outputs, *message.mutable_outputs());
  message.mutable_frames()->Assign(reply.frames.begin(), reply.frames.end());
  for (const auto& [id, snapshot] : reply.snapshots) {
    message.add_snapshots()->set_id(id);
    Fill(snapshot, *message.mutable_snapshots()->rbegin()->mutable_snapshot());
  }
  for (const auto& [id, error] : reply.errors) {
    message.add_errors()->set_id(id);
    Fill(error, *message.mutable_errors()->rbegin()->mutable_error());
  }
  for (const auto& [name, counts] : reply.rows)
    (*message.mutable_rows())[name].mutable_counts()->Assign(counts.begin(), counts.end());
  message.set_handover(reply.handover);
  if (reply.outcome == nullptr) return message;
  v1::Execution& execution = *message.mutable_execution();
  execution.set_model_version(reply.model->version);
  execution.set_device(reply.outcome->device);
  execution.set_kernel(reply.outcome->kernel);
  execution.set_batch_size(reply.outcome->batch_size);
  execution.set_queue_seconds(reply.outcome->queue_time.count());
  execution.set_compute_seconds(reply.outcome->compute_time.count());
  return message;
}

TEST_F(StreamWireTest, AResponseHasTheBytesThatProtobufWrites) {
  const auto text = [&] { return Maybe() ? "text" : ""; };
  int gapped = 0;
  for (int round = 0; round < 500; ++round) {
    const Tensor state = AnyTensor(100);
    const Model model{.version = Number()};
    const Outcome outcome{{}, text(), text(), Number(), Seconds(Below(2)), Seconds(Number()) / 7};
    StreamReply reply{.handover = Maybe()};
    if (Maybe()) reply.accepted = Invalid("{}", text());
    if (Maybe()) reply.y = AnyTensor(100);
    if (Maybe()) std::tie(reply.model, reply.outcome) = std::pair(&model, &outcome);
    for (const char* name : {"", "a", "b"}) {
      if (Maybe()) reply.outputs[name] = AnyTensor(100);
      if (Maybe()) reply.frames.push_back(Number());
      if (Maybe()) reply.rows[name] = reply.frames;
      if (Maybe()) reply.errors.emplace_back(Number(), Error{Code::kNotFound, text()});
      if (Maybe()) continue;
      Snapshot snapshot{static_cast<uint32_t>(Below(3)), text(), Number(), text(), Number()};
      snapshot.state.resize(Below(3), state.view());
      if (Maybe()) snapshot.remainder = state.view();
      if (Maybe()) snapshot.config = text();
      snapshot.frame = Below(2) * 512;
      if (snapshot.config) snapshot.sample_rate = Below(2) * 44'100;
      if (snapshot.config) snapshot.samples = Number();
      reply.snapshots.emplace_back(Number(), snapshot);
    }
    const std::string expected = InOrder(ResponseOf(reply));
    std::string written(ResponseSize(reply), '?');
    WriteResponse(reply, written.data());
    ASSERT_TRUE(written == expected) << round;
    gapped += !GappedResponse(reply).gaps.empty();
    const grpc::ByteBuffer buffer = Serialize(reply);
    reply = {};
    ASSERT_TRUE(BytesOf(buffer) == expected) << round;
  }
  EXPECT_GT(gapped, 50);
}

}  // namespace
}  // namespace rondo
