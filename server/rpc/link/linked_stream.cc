#include "server/rpc/link/linked_stream.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/host_memory.h"
#include "server/rpc/stream_wire.h"

namespace rondo {
namespace {

// What a waiting request costs beside its bytes.
constexpr int64_t kRequestOverhead = 128;

}  // namespace

LinkedStream::~LinkedStream() {
  StopReading();
  if (stream_) server().streams.Close(stream_);
}

void LinkedStream::Start(const Result<std::string>& caller) {
  reading_ = caller.has_value();
  if (!caller) return Finish("", std::unexpected(caller.error()));
  stream_ = server().streams.Open(*this, server().quotas.Of(*caller));
  stream_->Start();
}

bool LinkedStream::BeginRequest(size_t size) {
  if (input_ended_) return false;
  if (!reading_) return true;
  if (!link::IsInWindow(waiting_.size(), waiting_bytes_)) return false;
  if (const int64_t limit = server().limits.message_bytes; std::cmp_greater(size, limit)) {
    // Clients know gRPC's words for this.
    Refuse({Code::kResourceExhausted,
            Format("Received message larger than max ({} vs. {})", size, limit)});
  } else if (void* const bytes = std::malloc(std::max<size_t>(size, 1))) {
    incoming_ = {{static_cast<char*>(bytes), std::free}, size};
  } else {
    Refuse(OutOfHostMemory().error());
  }
  return true;
}

void LinkedStream::Hold(Request& request, int64_t bytes) {
  request.held += bytes;
  held_.Add(bytes);
}

void LinkedStream::AddToRequest(std::string_view bytes) {
  if (!incoming_.bytes) return;
  incoming_.received += bytes.copy(incoming_.bytes.get() + incoming_.received, bytes.size());
  if (incoming_.received < incoming_.size) return Hold(incoming_, std::ssize(bytes));
  if (waiting_.empty() && wants_request_.exchange(false))
    return Deliver(std::exchange(incoming_, {}));
  Hold(incoming_, std::ssize(bytes) + kRequestOverhead);
  waiting_bytes_ += incoming_.size;
  waiting_.push_back(std::exchange(incoming_, {}));
  DeliverWaiting();
}

bool LinkedStream::EndInput() {
  if (std::exchange(input_ended_, true)) return false;
  if (stream_) DeliverWaiting();
  return true;
}

void LinkedStream::Deliver(Request request) {
  held_.Free(request.held);
  const std::string_view bytes(request.bytes.get(), request.size);
  stream_->Received(ReadStreamMessage(bytes, std::move(request.bytes), server().limits));
}

void LinkedStream::DeliverWaiting() {
  while (!waiting_.empty()) {
    has_waiting_ = true;
    if (!wants_request_.exchange(false)) return;
    has_waiting_ = false;
    Request first = std::move(waiting_.front());
    waiting_.pop_front();
    waiting_bytes_ -= first.size;
    Deliver(std::move(first));
  }
  if (input_ended_) stream_->EndInput();
}

void LinkedStream::Read() {
  wants_request_ = true;
  if (!has_waiting_) return;
  link_.Post([weak = weak_from_this()] {
    if (const std::shared_ptr<LinkedStream> self = weak.lock()) self->DeliverWaiting();
  });
}

void LinkedStream::Write(std::string_view model, StreamReply& reply) {
  Count(model, reply);
  if (reply.handover) reading_ = false;
  const auto size = static_cast<uint32_t>(ResponseSize(reply));
  const auto fill = [&reply, size](char* to) {
    WriteResponse(reply, to);
    if (size < HostMemory::kLargeBytes) return;
    reply.y.reset();  // Its copy may have to wait for the client.
    reply.outputs.clear();
  };
  if (link_.Write({{number_, link::Kind::kMessage, size}, fill, [this] { stream_->Written(); }}))
    stream_->WrittenAtOnce();
}

void LinkedStream::StopReading() {
  reading_ = false;
  held_.Free(std::exchange(incoming_, {}).held);
  for (const Request& request : waiting_) held_.Free(request.held);
  waiting_.clear();
  waiting_bytes_ = 0;
}

void LinkedStream::Refuse(Error error) {
  StopReading();
  stream_->Refuse(std::move(error));
}

void LinkedStream::Shed(const Error& error) {
  if (incoming_.held > 0 || !waiting_.empty()) Refuse(error);
}

void LinkedStream::Cancel() {
  StopReading();
  if (stream_) stream_->Cancel();
}

}  // namespace rondo
