// One Forward, Backward or Infer, whose large tensors go through shared memory where they can.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/tensor.h"
#include "client/cpp/link/links.h"
#include "client/cpp/unary_call.h"

namespace rondo {

// One block holds the inputs, and after them the reply's room. The request and the tensors' bytes
// outlive it.
class TensorCall {
 public:
  template <typename Request, typename Response>
  using Method = UnaryMethod<v1::RondoService::Stub, Request, Response>;
  template <typename Response>
  using Answer = Result<std::pair<Response, std::shared_ptr<const Connection>>>;

  TensorCall(Connections& connections, Deadline deadline)
      : connections_(connections), links_(connections.links()), deadline_(deadline) {}

  // Makes that tensor of the request stand for the view. Large bytes are only copied later.
  void operator()(v1::Tensor& message, const TensorView& view);

  // As CallAny.
  template <typename Request, typename Response>
  Answer<Response> MakeAny(std::shared_ptr<const Connection> (Connections::*choose)(),
                           Method<Request, Response> method, Request& request) {
    // A block is known to one replica, as a tape is.
    return Make(
        method, request, [&] { return connections_.ForTape(); },
        [&] { return CallAny(connections_, choose, method, request, deadline_); });
  }

  // As CallOn.
  template <typename Request, typename Response>
  Answer<Response> MakeOn(const std::shared_ptr<const Connection>& connection,
                          Method<Request, Response> method, Request& request) {
    return Make(
        method, request, [&] { return connection; },
        [&] {
          return CallOn(*connection, method, request, deadline_).transform([&](auto own) {
            return std::pair(std::move(own), connection);
          });
        });
  }

 private:
  struct Part {
    v1::Tensor* message;
    std::string_view bytes;
  };

  static std::vector<v1::Tensor*> TensorsOf(v1::ForwardResponse& response);
  static std::vector<v1::Tensor*> TensorsOf(v1::BackwardResponse& response);
  static std::vector<v1::Tensor*> TensorsOf(v1::InferResponse& response);

  template <typename Request, typename Response>
  Answer<Response> Make(Method<Request, Response> method, Request& request, const auto& connect,
                        const auto& call_plainly) {
    const bool may_share = std::ranges::any_of(
        connections_.addresses(), [&](const auto& own) { return links_.IsWorthAsking(own); });
    kind_ = {request.model(), std::is_same_v<Request, v1::BackwardRequest>};
    std::optional<Answer<Response>> answer;
    if (may_share && IsLarge()) answer = Share(connect(), method, request);
    if (!answer) {
      request.clear_reply_room();
      PutInMessages();
      answer = call_plainly();
    }
    if (may_share && *answer) NoteSize(TensorsOf((*answer)->first));
    return *std::move(answer);
  }

  // None where the call is still to be made.
  template <typename Request, typename Response>
  std::optional<Answer<Response>> Share(std::shared_ptr<const Connection> connection,
                                        Method<Request, Response> method, Request& request) {
    if (!PutInBlock(connection, *request.mutable_reply_room())) return std::nullopt;
    Result<Response> response = CallOn(*connection, method, request, deadline_);
    if (!response && GoesAgain(*connection, response.error())) return std::nullopt;
    const Status taken =
        response ? TakeFromBlock(TensorsOf(*response)) : Status(std::unexpect, response.error());
    if (!taken) return Answer<Response>(std::unexpect, taken.error());
    return Answer<Response>(std::in_place, *std::move(response), std::move(connection));
  }

  bool IsLarge();
  bool PutInBlock(const std::shared_ptr<const Connection>& connection, v1::SharedBytes& room);
  void PutInMessages();
  bool GoesAgain(const Connection& connection, const Error& error);
  Status TakeFromBlock(const std::vector<v1::Tensor*>& tensors);
  void NoteSize(const std::vector<v1::Tensor*>& tensors);

  Connections& connections_;
  Links& links_;
  const Deadline deadline_;
  std::vector<Part> parts_;
  ReplySizes::Kind kind_;
  size_t sent_bytes_ = 0, part_bytes_ = 0, room_bytes_ = 0;
  bool lacks_bytes_ = false;  // A tensor of the caller's does, so any server refuses the call.
  std::shared_ptr<BlockLink> link_;
  std::unique_ptr<BlockLink::Block> block_;  // It is used again only after a reply.
};

}  // namespace rondo
