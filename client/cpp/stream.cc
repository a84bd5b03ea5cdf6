#include "client/cpp/stream.h"

#include <algorithm>
#include <utility>

#include "client/cpp/await.h"
#include "client/cpp/pipelines.h"
#include "client/cpp/reconnecting_call.h"
#include "client/cpp/reused_bytes.h"
#include "client/cpp/trace_scope.h"
#include "proto/translate.h"

namespace rondo {
namespace {

void CopyInto(v1::Tensor& message, const TensorView& view) {
  message.set_type(ToProto(view.type));
  message.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
  WithRoomFor(view.bytes.size(), *message.mutable_data()).assign(view.bytes);
}

// `message` is empty.
v1::StreamRequest ToProto(const StreamRequest& request, v1::StreamRequest message) {
  for (const SequenceId id : request.opens) message.mutable_opens()->add_ids(id);
  if (request.h0) *message.mutable_opens()->mutable_h0() = CopyToProto(*request.h0);
  if (request.c0) *message.mutable_opens()->mutable_c0() = CopyToProto(*request.c0);
  if (!request.first_inputs.empty()) {
    CopyToProto(request.first_inputs, *message.mutable_opens()->mutable_inputs());
  }
  if (const std::vector<int64_t>& rates = request.sample_rates; !rates.empty()) {
    (*message.mutable_opens()->mutable_inputs())[kSampleRateInput] =
        rondo::ToProto(Tensor::FromIntegers({std::ssize(rates)}, rates));
  }
  for (const auto& [id, snapshot] : request.imports) {
    v1::SequenceSnapshot& added = *message.add_imports();
    added.set_id(id);
    *added.mutable_snapshot() = snapshot;
  }
  for (const auto [id, parent] : request.forks) {
    message.mutable_forks()->add_ids(id);
    message.mutable_forks()->add_parents(parent);
  }
  if (!request.chunks.empty()) {
    v1::Chunks& chunks = *message.mutable_chunks();
    const auto count = static_cast<int>(request.chunks.size());
    chunks.mutable_ids()->resize(count, 0);
    chunks.mutable_lengths()->resize(count, 0);
    std::ranges::transform(request.chunks, chunks.mutable_ids()->mutable_data(),
                           &StreamRequest::Chunk::id);
    std::ranges::transform(request.chunks, chunks.mutable_lengths()->mutable_data(),
                           &StreamRequest::Chunk::length);
  }
  if (request.x) CopyInto(*message.mutable_chunks()->mutable_x(), *request.x);
  if (request.inputs) {
    CopyToProto(*request.inputs, *message.mutable_chunks()->mutable_named()->mutable_inputs());
  }
  message.mutable_resets()->Assign(request.resets.begin(), request.resets.end());
  message.mutable_exports()->Assign(request.exports.begin(), request.exports.end());
  message.mutable_closes()->Assign(request.closes.begin(), request.closes.end());
  for (const std::string& parent : TraceScope::Current()) message.add_traceparents(parent);
  return message;
}

void Ignore(const StreamReply& /*reply*/) {}

}  // namespace

Stream::Stream(std::unique_ptr<ReconnectingCall> call) : call_(std::move(call)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

void Stream::Send(const StreamRequest& request, Callback done) {
  call_->Send(ToProto(request, call_->TakeSpare()), std::move(done));
}

Result<StreamReply> Stream::Send(const StreamRequest& request) {
  return Await<StreamReply>(uses_shared_memory(),
                            [&](Callback done) { Send(request, std::move(done)); });
}

Result<StreamReply> Stream::SendForOne(const StreamRequest& request) {
  RONDO_ASSIGN(StreamReply reply, Send(request));
  if (reply.errors.empty()) return reply;
  return std::unexpected(reply.errors.begin()->second);
}

Status Stream::Open(SequenceId id, const NamedViews& inputs) {
  return SendForOne({.opens = {id}, .first_inputs = inputs}).transform(Ignore);
}

Status Stream::Open(SequenceId id, int64_t sample_rate) {
  if (sample_rate == 0) return Open(id);
  return SendForOne({.opens = {id}, .sample_rates = {sample_rate}}).transform(Ignore);
}

Status Stream::Import(SequenceId id, const v1::Snapshot& snapshot) {
  return SendForOne({.imports = {{id, snapshot}}}).transform(Ignore);
}

Status Stream::Fork(SequenceId id, SequenceId parent) {
  return SendForOne({.forks = {{id, parent}}}).transform(Ignore);
}

Result<Tensor> Stream::Feed(SequenceId id, const TensorView& x) {
  const int64_t length = x.shape.empty() ? 0 : x.shape[0];
  RONDO_ASSIGN(StreamReply reply, SendForOne({.chunks = {{id, length}}, .x = x}));
  return OnlyOutput(std::move(reply.y).value_or(Tensor()), reply.outputs);
}

Result<NamedTensors> Stream::Feed(SequenceId id, const NamedViews& inputs, int64_t steps) {
  RONDO_ASSIGN(StreamReply reply, SendForOne({.chunks = {{id, steps}}, .inputs = inputs}));
  return std::move(reply.outputs);
}

Result<v1::Snapshot> Stream::Export(SequenceId id) {
  RONDO_ASSIGN(StreamReply reply, SendForOne({.exports = {id}}));
  return std::move(reply.snapshots[id]);
}

Status Stream::Close(SequenceId id) { return SendForOne({.closes = {id}}).transform(Ignore); }

Result<NamedTensors> Stream::Finish(SequenceId id, DType type) {
  RONDO_ASSIGN(StreamReply reply,
               SendForOne({.chunks = {{id, 1}}, .inputs = NoAudio(type), .closes = {id}}));
  return std::move(reply.outputs);
}

void Stream::Wait() { call_->Wait(); }

void Stream::Cancel() { call_->Cancel(); }

int64_t Stream::resumptions() const { return call_->resumptions(); }

bool Stream::uses_shared_memory() const { return call_->uses_shared_memory(); }

}  // namespace rondo
