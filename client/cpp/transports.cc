#include "client/cpp/transports.h"

#include <grpcpp/grpcpp.h>

#include <utility>

#include "client/cpp/grpc_transport.h"
#include "client/cpp/link/links.h"

namespace rondo {
namespace {

// Asks the replica for shared memory, and then stands for the transport that follows from that.
class AskingTransport final : public CallTransport {
 public:
  AskingTransport(Links& links, const Connection& connection, Owner& owner)
      : links_(links), connection_(connection), owner_(owner) {
    connection.Sign(context_);
    connection.rondo->async()->ShareMemory(&context_, &request_, &invitation_,
                                           [this](const grpc::Status& status) { Choose(status); });
  }

 private:
  bool ready() const override { return chosen_ && chosen_->ready(); }
  void Send(std::shared_ptr<const v1::StreamRequest> request) override {
    chosen_->Send(std::move(request));
  }
  void EndInput() override { chosen_->EndInput(); }
  void Cancel() override {
    cancelled_ = true;
    chosen_ ? chosen_->Cancel() : context_.TryCancel();
  }
  bool uses_shared_memory() const override { return chosen_ && chosen_->uses_shared_memory(); }

  void Choose(const grpc::Status& status) {
    // A stream would find no server either.
    if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED)
      return owner_.Ended(status);
    const std::shared_ptr<StreamLink> link = status.ok() ? links_.ForStream(invitation_) : nullptr;
    if (!link) links_.NoteFailure(connection_.address);
    const std::scoped_lock lock(owner_.mutex());
    if (link) chosen_ = link->StartCall(connection_.BearerToken(), owner_);
    if (!chosen_) chosen_ = StartGrpcCall(connection_, owner_);
    cancelled_ ? chosen_->Cancel() : owner_.Write();
  }

  Links& links_;
  const Connection& connection_;
  Owner& owner_;
  grpc::ClientContext context_;
  v1::ShareMemoryRequest request_;
  v1::ShareMemoryResponse invitation_;
  std::unique_ptr<CallTransport> chosen_;
  bool cancelled_ = false;
};

}  // namespace

std::unique_ptr<CallTransport> StartCall(Links& links, const Connection& connection,
                                         CallTransport::Owner& owner) {
  if (!links.IsWorthAsking(connection.address)) return StartGrpcCall(connection, owner);
  return std::make_unique<AskingTransport>(links, connection, owner);
}

}  // namespace rondo
