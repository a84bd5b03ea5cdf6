// A stream's message, with its snapshots. It is sent twice, so that it also meets what it opened.
#include <semaphore>

#include "fuzz/harness.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/plain_request.h"
#include "server/rpc/stream_wire.h"

namespace rondo::fuzz {
namespace {

class Caller : private Stream::Transport {
 public:
  Caller() { stream_->Start(); }
  ~Caller() override {
    stream_->Cancel();
    while (!finished_) answered_.acquire();
    Server().streams.Close(stream_);
  }

  // Empty where the stream has ended.
  v1::StreamResponse Ask(const v1::StreamRequest& request) {
    if (finished_) return {};
    const auto bytes = std::make_shared<std::string>(request.SerializeAsString());
    stream_->Received(ReadStreamMessage(*bytes, bytes, Server().limits));
    answered_.acquire();
    stream_->Written();
    return std::exchange(response_, {});
  }

 private:
  void Read() override {}
  void CountExpiries(std::string_view /*model*/, int64_t /*count*/) override {}
  void Write(std::string_view /*model*/, StreamReply& reply) override {
    if (!reply.accepted) ExpectClear(reply.accepted.error());
    for (const auto& [id, error] : reply.errors) ExpectClear(error);
    std::string bytes(ResponseSize(reply), '\0');
    WriteResponse(reply, bytes.data());
    Expect(response_.ParseFromString(bytes), "Protobuf reads each response");
    answered_.release();
  }
  void Finish(std::string_view /*model*/, const Status& /*status*/) override {
    finished_ = true;
    answered_.release();
  }

  std::counting_semaphore<> answered_{0};
  std::atomic<bool> finished_ = false;
  v1::StreamResponse response_;
  std::shared_ptr<Stream> stream_ = Server().streams.Open(*this);
};

// A fuzzer would never guess a hash.
void FillInHashes(v1::StreamRequest& request) {
  for (v1::SequenceSnapshot& imported : *request.mutable_imports()) {
    v1::Snapshot& snapshot = *imported.mutable_snapshot();
    const auto version = Server().runtime.Find(snapshot.model());
    if (version && snapshot.model_hash().empty())
      snapshot.set_model_hash((*version)->model->identity.hash);
  }
}

void Try(v1::StreamRequest request) {
  FillInHashes(request);
  Caller caller;
  v1::StreamRequest resumption;
  resumption.set_model(request.model());
  *resumption.mutable_imports() = caller.Ask(request).snapshots();
  caller.Ask(request);
  for (const v1::SequenceError& failed : Caller().Ask(resumption).errors()) {
    Expect(failed.error().message().contains("position"), "what is exported can be imported");
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return Replace({data, room}, size, seed, [](const std::string& input, Random& random) {
    return MutatedAs(v1::StreamRequest(), input, random, MendTensor);
  });
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const Device& device = *Server().runtime.devices()[0];
  if (v1::StreamRequest request; request.ParseFromString({data, size})) {
    Try(std::move(request));
  } else {
    Expect(!ReadPlainRequest({data, size}, nullptr), "what Protobuf refuses is no plain request");
  }
  Expect(device.sequences() == 0, "sequences end with their stream");
  return 0;
}

}  // namespace rondo::fuzz
