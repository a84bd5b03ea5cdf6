#include "server/runtime/streams/duplex_call.h"

#include <utility>

namespace rondo {

void DuplexCall::Start() {
  Update([] {});
}

void DuplexCall::EndInput() {
  Update([&] {
    if (open_) Close({});
  });
}

void DuplexCall::Written() {
  Update([&] {
    writing_ = false;
    PopReply();
  });
}

void DuplexCall::Cancel() {
  Update([&] { Abort({Code::kCancelled, "the stream was cancelled, or its deadline passed"}); });
}

void DuplexCall::Refuse(Error error) {
  Update([&] {
    if (open_) Close(std::unexpected(std::move(error)));
  });
}

void DuplexCall::Close(Status ending) {
  open_ = false;
  ending_ = std::move(ending);
}

void DuplexCall::Abort(Error error) {
  if (!aborted_.exchange(true)) Close(std::unexpected(std::move(error)));
}

void DuplexCall::Advance() {
  BeginWork();
  while (!writing_ && HasReply()) {
    if (!aborted_) {
      writing_ = true;
      WriteReply();
      if (writing_) break;
    }
    PopReply();
    if (!aborted_) BeginWork();
  }
  const auto [messages, bytes] = held();
  if (open_) {
    const bool full = messages >= kWindowMessages || bytes >= kWindowBytes;
    if (!full && !std::exchange(reading_, true)) ReadRequest();
  } else if (messages == 0) {
    finished_ = true;
    End(ending_);
  }
}

}  // namespace rondo
