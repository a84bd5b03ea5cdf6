#include "server/rpc/guarded_service.h"

#include <grpcpp/impl/server_callback_handlers.h>

namespace rondo {

void GuardedService::Add(std::string_view name, UnaryCall::Handler handler) {
  handler.name = Format("{}/{}", name_, name);
  AddStream(name, [this, handler = std::move(handler)](grpc::CallbackServerContext* context) {
    return new UnaryCall(server_, *context, handler);
  });
}

// As the code that gRPC generates does for a raw stream. The service owns both objects.
void GuardedService::AddStream(std::string_view name,
                               std::function<RawReactor*(grpc::CallbackServerContext*)> start) {
  using namespace grpc::internal;  // NOLINT(google-build-using-namespace)
  const std::string& path = paths_.emplace_front(Format("/{}/{}", name_, name));
  AddMethod(new RpcServiceMethod(path.c_str(), RpcMethod::BIDI_STREAMING, nullptr));
  MarkMethodRawCallback(
      count_++, new CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>(std::move(start)));
}

}  // namespace rondo
