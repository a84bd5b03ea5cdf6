#include "server/runtime/testing.h"

#include <utility>

namespace rondo::testing {

std::future<Result<Outcome>> Submit(Job job) {
  const auto promise = std::make_shared<std::promise<Result<Outcome>>>();
  job.done = [promise](Result<Outcome> outcome) { promise->set_value(std::move(outcome)); };
  std::future<Result<Outcome>> future = promise->get_future();
  if (const Status admitted = Device::Submit(std::move(job)); !admitted) {
    promise->set_value(std::unexpected(admitted.error()));
  }
  return future;
}

std::future<Result<Outcome>> Submit(const Version& version, Call call) {
  return Submit({.call = std::move(call), .loaded = version.Least(&Device::jobs)});
}

void DevicesTest::SetUp() {
  if (on_gpu()) Open("cuda");
  if (IsSkipped() || HasFailure()) return;
  DeviceOptions options{GetParam()};
  options.each.max_sequences = kSlots;
  options.each.on_batch = [this](auto&&...) {
    ++batches_;
    batches_.notify_all();
    holding_.wait(true);
  };
  runtime_ = std::make_unique<Runtime>(ValueOf(StartDevices(options)));
}

const Version& DevicesTest::Serve(Model model) {
  const std::shared_ptr<const Version> version = ValueOf(runtime_->Place(std::move(model)));
  runtime_->Publish(version->model->name, {version});
  return *version;
}

void DevicesTest::Hold(const Version& version) {
  holding_ = true;
  held_x_ = Tensor::Zeros(DType::kF32, {1, 1, version.model->signature.input_size});
  for (const std::unique_ptr<LoadedModel>& loaded : version.loaded) {
    const int before = batches_;
    held_.push_back(Submit({.call = ValueOf(Call::Check(*version.model, {.x = held_x_.view()}, {})),
                            .loaded = {version.shared_from_this(), loaded.get()}}));
    batches_.wait(before);
  }
}

void DevicesTest::Release() {
  holding_ = false;
  holding_.notify_all();
  for (const auto& outcome : std::exchange(held_, {})) outcome.wait();
}

}  // namespace rondo::testing
