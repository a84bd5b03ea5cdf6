#include "client/cpp/grpc_transport.h"

#include <grpcpp/grpcpp.h>

#include <utility>

namespace rondo {
namespace {

// gRPC runs no reaction on the thread that starts an operation, so these start under the lock.
class GrpcTransport final : public CallTransport,
                            private grpc::ClientBidiReactor<v1::StreamRequest, v1::StreamResponse> {
 public:
  GrpcTransport(const Connection& connection, Owner& owner) : owner_(owner) {
    connection.Sign(context_);
    connection.rondo->async()->Stream(&context_, this);
    AddHold();  // For the writes, which other threads start.
    StartRead(&response_);
    StartCall();
  }

 private:
  bool ready() const override { return writable_ && !writing_; }

  void Send(std::shared_ptr<const v1::StreamRequest> request) override {
    writing_ = std::move(request);
    StartWrite(writing_.get());
  }

  void EndInput() override { StartWritesDone(); }
  void Cancel() override { context_.TryCancel(); }
  bool uses_shared_memory() const override { return false; }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(owner_.mutex());
    writing_.reset();
    writable_ &= ok;
    owner_.Write();
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      owner_.Received(response_);
      return StartRead(&response_);
    }
    const std::scoped_lock lock(owner_.mutex());
    writable_ = false;
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override { owner_.Ended(status); }

  Owner& owner_;
  grpc::ClientContext context_;
  std::shared_ptr<const v1::StreamRequest> writing_;
  bool writable_ = true;
  v1::StreamResponse response_;
};

}  // namespace

std::unique_ptr<CallTransport> StartGrpcCall(const Connection& connection,
                                             CallTransport::Owner& owner) {
  return std::make_unique<GrpcTransport>(connection, owner);
}

}  // namespace rondo
