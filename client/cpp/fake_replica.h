// A server on loopback that holds tapes and one trainer, and loses replies when a test says so.
#pragma once

#include <grpcpp/grpcpp.h>

#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/format.h"
#include "proto/translate.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "rondo/v1/training.grpc.pb.h"

namespace rondo {

// A batch is one token id, which is also its step's loss.
class FakeReplica : public v1::RondoService::Service, public v1::TrainingService::Service {
 public:
  enum class Fault : uint8_t { kNone, kLoseRequest, kLoseReply, kBusy };

  FakeReplica() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterService(static_cast<v1::RondoService::Service*>(this))
                  .RegisterService(static_cast<v1::TrainingService::Service*>(this))
                  .BuildAndStart();
    address = Format("127.0.0.1:{}", port);
  }

  void Stop() { server_->Shutdown(); }

  // For the next calls that step or publish.
  void set_faults(std::deque<Fault> faults) {
    const std::scoped_lock lock(mutex_);
    faults_ = std::move(faults);
  }
  // The batches of the steps that it has taken.
  std::vector<int64_t> batches() {
    const std::scoped_lock lock(mutex_);
    return batches_;
  }

  std::string address;

 private:
  using Context = grpc::ServerContext;

  grpc::Status Forward(Context* /*context*/, const v1::ForwardRequest* request,
                       v1::ForwardResponse* response) override {
    const std::scoped_lock lock(mutex_);
    *response->mutable_y() = request->x();
    if (request->keep_tape()) {
      response->set_tape(*tapes_.insert(Format("{}/{}", address, ++kept_)).first);
    }
    return grpc::Status::OK;
  }

  grpc::Status Backward(Context* /*context*/, const v1::BackwardRequest* request,
                        v1::BackwardResponse* response) override {
    const std::scoped_lock lock(mutex_);
    if (tapes_.erase(request->tape()) == 0) return {grpc::NOT_FOUND, "no such tape"};
    (*response->mutable_gradients())["dx"] = request->dy();
    return grpc::Status::OK;
  }

  grpc::Status CreateTrainer(Context* /*context*/, const v1::CreateTrainerRequest* request,
                             v1::CreateTrainerResponse* response) override {
    response->mutable_trainer()->set_id(address);
    response->mutable_trainer()->set_seed(request->seed());
    return grpc::Status::OK;
  }

  grpc::Status Step(Context* /*context*/, const v1::StepRequest* request,
                    v1::StepResponse* response) override {
    return WithFault([&]() -> grpc::Status {
      if (request->trainer() != address) return {grpc::NOT_FOUND, "no such trainer"};
      const int64_t batch = ViewOf("", request->x())->IntegerAt(0);
      if (batch < 0) return {grpc::INVALID_ARGUMENT, "bad batch"};
      if (request->step() == std::ssize(batches_) + 1) batches_.push_back(batch);
      if (request->step() != std::ssize(batches_) || batch != batches_.back()) {
        return {grpc::FAILED_PRECONDITION, "wrong number"};
      }
      response->set_step(request->step());
      response->set_loss(static_cast<double>(batch));
      return grpc::Status::OK;
    });
  }

  // Its y is the batches so far.
  grpc::Status Evaluate(Context* /*context*/, const v1::EvaluateRequest* /*request*/,
                        v1::EvaluateResponse* response) override {
    const std::vector<int64_t> taken = batches();
    (*response->mutable_outputs())["y"] = ToProto(Tensor::FromIntegers({std::ssize(taken)}, taken));
    return grpc::Status::OK;
  }

  grpc::Status Publish(Context* /*context*/, const v1::PublishRequest* /*request*/,
                       v1::PublishResponse* response) override {
    return WithFault([&] {
      response->set_model_version(++version_);
      return grpc::Status::OK;
    });
  }

  grpc::Status WithFault(const auto& work) {
    const std::scoped_lock lock(mutex_);
    if (faults_.empty()) return work();
    const Fault fault = faults_.front();
    faults_.pop_front();
    if (fault == Fault::kNone) return work();
    if (fault == Fault::kBusy) return {grpc::RESOURCE_EXHAUSTED, "retry later"};
    if (fault == Fault::kLoseReply) work();
    return {grpc::UNAVAILABLE, "lost"};
  }

  std::mutex mutex_;  // Guards all below.
  std::deque<Fault> faults_;
  std::set<std::string> tapes_;
  std::vector<int64_t> batches_;
  int64_t kept_ = 0, version_ = 1;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace rondo
