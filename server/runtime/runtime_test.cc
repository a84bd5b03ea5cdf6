// Real devices under many callers.
#include "server/runtime/runtime.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "kernels/testing/backends.h"
#include "server/model/testing.h"
#include "server/runtime/testing.h"

namespace rondo::testing {
namespace {

using ::testing::HasSubstr;

class RuntimeTest : public DevicesTest {
 protected:
  const Version& Add(Cell cell, DType precision) {
    return Serve(RandomModel({{cell, precision, 48, 24}, 2, 1}));
  }
};

TEST_P(RuntimeTest, RaggedRequestsFromManyThreadsNeverCorruptARow) {
  const Version& version = Add(Cell::kLstm, on_gpu() ? DType::kF16 : DType::kF32);
  std::vector<std::jthread> callers;
  for (int64_t caller = 1; caller <= 8; ++caller) {
    callers.emplace_back([&, caller] {
      const PaddedBatch batch(*version.model, {caller, 0, 12 - caller, 3}, 12, caller % 2 == 0);
      for (int turn = 0; turn < 125; ++turn) {
        Call call = turn % 5 == 0 ? batch.MakeCall(Pass::kBackward, {"dx"})
                                  : batch.MakeCall(Pass::kForward);
        ASSERT_EQ(batch.Misses(ValueOf(Submit(version, std::move(call)).get()).tensors), "");
      }
    });
  }
}

TEST_P(RuntimeTest, BackwardRequestsAtOnceEachGetTheirOwnWeightGradients) {
  const Version& version = Add(Cell::kGru, DType::kF32);
  const std::array batches = {PaddedBatch(*version.model, {5, 2}, 5),
                              PaddedBatch(*version.model, {9}, 9)};
  std::vector<std::future<Result<Outcome>>> pending(10);
  for (size_t i = 0; i < pending.size(); ++i)
    pending[i] = Submit(version, batches[i % 2].MakeCall(Pass::kBackward));
  for (size_t i = 0; i < pending.size(); ++i) {
    const NamedTensors reply = ValueOf(pending[i].get()).tensors;
    EXPECT_EQ(reply.size(), 10);
    EXPECT_EQ(batches[i % 2].Misses(reply), "");
  }
}

TEST_P(RuntimeTest, BackwardLeavesTheWeightsUnchanged) {
  const Version& version = Add(Cell::kLstm, DType::kF32);
  const PaddedBatch batch(*version.model, {6, 4}, 6);
  const auto y = [&] {
    return ValueOf(Submit(version, batch.MakeCall(Pass::kForward)).get()).tensors.at("y").bytes;
  };
  const std::string before = y();
  EXPECT_EQ(batch.Misses(ValueOf(Submit(version, batch.MakeCall(Pass::kBackward)).get()).tensors),
            "");
  EXPECT_EQ(y(), before);
}

TEST_P(RuntimeTest, EveryCellRunsOnTheChosenDevice) {
  for (const Cell cell : kCells) {
    const Version& version = Serve(RandomModel({{cell, DType::kF32, 4, 6}}));
    const PaddedBatch batch(*version.model, {3}, 3);
    const Outcome outcome = ValueOf(Submit(version, batch.MakeCall(Pass::kForward)).get());
    EXPECT_EQ(batch.Misses(outcome.tensors), "");
    EXPECT_TRUE(outcome.device.starts_with(on_gpu() ? "cuda" : "cpu"));
  }
}

TEST_P(RuntimeTest, ChangingBatchSizesBringMemoryToAPlateau) {
  const Version& version = Add(Cell::kLstm, DType::kF32);
  std::vector<PaddedBatch> batches;
  for (const size_t size : {16, 7, 7, 33})
    batches.emplace_back(*version.model, std::vector<int64_t>(size, 4), 4);
  const auto reserved_after = [&](int rounds) {
    for (int i = 0; i < rounds * 4; ++i)
      ValueOf(Submit(version, batches[i % 4].MakeCall(Pass::kForward)).get());
    return runtime_->devices()[0]->pool().bytes_reserved();
  };
  const int64_t early = reserved_after(2);
  EXPECT_EQ(reserved_after(50), early);
}

TEST_P(RuntimeTest, LoadingAndUnloadingInALoopLeavesNothingBehind) {
  const Model model = RandomModel({{Cell::kLstm, DType::kF32, 48, 24}, 2, 1});
  const PaddedBatch batch(model, {6, 4}, 6);
  const auto in_use_after = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      runtime_->Remove(model.name);
      const Result<Outcome> outcome = Submit(Serve(model), batch.MakeCall(Pass::kForward)).get();
      EXPECT_EQ(batch.Misses(ValueOf(outcome).tensors), "");
      while (!runtime_->Retired().empty()) std::this_thread::yield();
    }
    return runtime_->devices()[0]->pool().bytes_in_use();
  };
  const int64_t early = in_use_after(2);
  EXPECT_LE(in_use_after(30), 2 * early);  // The last but one may still be on its way out.
}

TEST_P(RuntimeTest, EveryDeviceOutlastsTheLastJobOfAny) {
  const Version& version = Add(Cell::kGru, DType::kF32);
  const PaddedBatch batch(*version.model, {3}, 3);
  Device& first = version.loaded.front()->device();
  const std::string description = first.description();
  std::atomic<bool> answered = false;
  ASSERT_TRUE(
      Device::Submit({.call = batch.MakeCall(Pass::kForward),
                      .done =
                          [&](auto) {
                            std::this_thread::sleep_for(std::chrono::milliseconds(100));
                            answered = first.description() == description;
                          },
                      .loaded = {version.shared_from_this(), version.loaded.back().get()}}));
  runtime_.reset();
  EXPECT_TRUE(answered);
}

INSTANTIATE_TEST_SUITE_P(, RuntimeTest, DeviceLists(), DeviceListName);

TEST(StartDevices, RefusesAnUnknownDeviceByName) {
  for (const char* list : {"gpu", "cpu,", "cuda:", "cuda:-1", "cuda:0x", "auto,cpu", ""}) {
    const Result<Devices> devices = StartDevices({list});
    ASSERT_FALSE(devices) << list;
    EXPECT_THAT(devices.error().message, HasSubstr("--devices"));
  }
}

}  // namespace
}  // namespace rondo::testing
