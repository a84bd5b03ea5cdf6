#include "client/load/load.h"

#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <numeric>
#include <string>

namespace rondo::load {
namespace {

// Counts what it is sent, and answers with nothing.
class CountingServer : public v1::RondoService::Service {
 public:
  CountingServer() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterService(this)
                  .BuildAndStart();
    address = "127.0.0.1:" + std::to_string(port);
  }

  std::string address;
  std::atomic<int64_t> opens = 0, closes = 0, chunks = 0, steps = 0, bytes = 0;

 private:
  grpc::Status ListModels(grpc::ServerContext* /*context*/,
                          const v1::ListModelsRequest* /*request*/,
                          v1::ListModelsResponse* response) override {
    response->add_models()->set_input_size(3);
    return grpc::Status::OK;
  }

  grpc::Status Stream(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::StreamResponse, v1::StreamRequest>* call) override {
    for (v1::StreamRequest request; call->Read(&request); call->Write({})) {
      const v1::Chunks& own = request.chunks();
      opens += request.opens().ids_size();
      closes += request.closes_size();
      chunks += own.ids_size();
      steps += std::reduce(own.lengths().begin(), own.lengths().end());
      bytes += std::ssize(own.x().data());
    }
    return grpc::Status::OK;
  }

  std::unique_ptr<grpc::Server> server_;
};

TEST(Load, SendsItsSharesOfLongerChunksAndNewSequencesAndCountsNoWarmUp) {
  CountingServer server;
  const Load load{.sequences = 100,
                  .batch = 40,
                  .replaced = 10,
                  .longer = 0.25,
                  .interval = Seconds(0.005),
                  .warm_up = Seconds(0.02),
                  .duration = Seconds(0.1),
                  .grace = Seconds(100)};
  int64_t chunks_before = 0, steps_before = 0, closes_before = 0;
  const Result<Report> report = load::Run(Client(server.address), load, {.began = [&] {
                                            chunks_before = server.chunks;
                                            steps_before = server.steps;
                                            closes_before = server.closes;
                                          }});
  ASSERT_TRUE(report);
  EXPECT_EQ(report->due, 3 * 20);
  EXPECT_EQ(report->sent, report->due);
  EXPECT_EQ(report->latency.count(), report->due);
  EXPECT_EQ(report->steps, 2500);
  EXPECT_EQ(server.steps - steps_before, 2500);
  EXPECT_EQ(server.chunks - chunks_before, 2000);
  EXPECT_EQ(server.closes - closes_before, 100);
  EXPECT_EQ(server.opens, 100 + server.closes);
  EXPECT_EQ(server.bytes, server.steps * 3 * sizeof(float));
}

TEST(Load, SequencesOfASoundBeginAtTheirOwnPhases) {
  CountingServer server;
  const Load load{.sequences = 8,
                  .batch = 8,
                  .width = 5,
                  .duration = Seconds(0.05),
                  .grace = Seconds(100),
                  .phases = 4,
                  .sound = Tensor::Zeros(DType::kI16, {23})};
  ASSERT_TRUE(load::Run(Client(server.address), load, {}));
  EXPECT_EQ(server.steps, 2 * (1 + 2 + 3) + 5 * 8);
  EXPECT_EQ(server.bytes, server.steps * 5 * sizeof(int16_t));
}

TEST(Load, EndsOnceItsP99CannotBeUnderTheLimit) {
  CountingServer server;
  const Result<Report> report = load::Run(
      Client(server.address), {.duration = Seconds(20), .p99_limit = Seconds::zero()}, {});
  ASSERT_TRUE(report);
  EXPECT_LT(report->sent, report->due);
  EXPECT_EQ(report->latency.count(), report->sent);
}

}  // namespace
}  // namespace rondo::load
