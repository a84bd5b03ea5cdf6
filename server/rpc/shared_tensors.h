// One unary call's tensors in its caller's blocks of shared memory.
#pragma once

#include <cstdint>
#include <forward_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/translate.h"
#include "server/rpc/server_context.h"

namespace rondo {

// The caller may change the blocks at any time. Floats are viewed in place, since no value of
// theirs is trusted: any that become indices are converted, and then checked. All other types are
// copied. The blocks stay mapped for as long as it lives. One thread at a time may call it.
class SharedTensors {
 public:
  // `caller` and `request` outlive its reading.
  SharedTensors(const ServerContext& server, std::string_view caller,
                const google::protobuf::MessageLite& request)
      : server_(server), caller_(caller), request_(request) {}

  static Result<std::shared_ptr<SharedTensors>> Of(const ServerContext& server,
                                                   std::string_view caller, const auto& request) {
    auto shared = std::make_shared<SharedTensors>(server, caller, request);
    if (request.has_reply_room()) RONDO_TRY(shared->SetRoom(request.reply_room()));
    return shared;
  }

  FindShared finder();

  // Has a stack's Forward write its y straight to the reply's room, if it fits.
  void PlaceY(Call& call);

  // These move large tensors to the reply's room, as far as they fit.
  void Place(v1::ForwardResponse& response);
  void Place(TensorMap& tensors);

 private:
  Status SetRoom(const v1::SharedBytes& room);
  Result<std::span<char>> Find(std::string_view name, const v1::SharedBytes& place);
  Result<std::string_view> Read(std::string_view name, DType type, const v1::SharedBytes& place);
  // Empty where so many bytes are better sent in the message, or do not fit.
  std::span<char> TakeRoom(size_t bytes);
  void Describe(std::span<const char> part, v1::Tensor& tensor) const;
  void Place(std::vector<v1::Tensor*> tensors);

  const ServerContext& server_;
  std::string_view caller_;
  const google::protobuf::MessageLite& request_;
  int64_t request_bytes_ = 0;  // With those in blocks, once there are any.
  std::vector<std::shared_ptr<const void>> blocks_;
  std::forward_list<std::string> copies_;
  std::string room_block_;
  uint64_t room_offset_ = 0;
  std::span<char> room_, y_;
  size_t room_used_ = 0;
};

}  // namespace rondo
