#include <optional>
#include <ranges>
#include <utility>

#include "proto/translate.h"
#include "server/rpc/plain_request.h"
#include "server/rpc/stream_wire.h"
#include "server/rpc/tracing.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

Status ReadTensors(const v1::StreamRequest& message, StreamMessage& read) {
  RONDO_ASSIGN(read.h0, ViewIf(message.opens().has_h0(), "h0", message.opens().h0()));
  RONDO_ASSIGN(read.c0, ViewIf(message.opens().has_c0(), "c0", message.opens().c0()));
  RONDO_ASSIGN(read.x, ViewIf(message.chunks().has_x(), "x", message.chunks().x()));
  RONDO_ASSIGN(read.first_inputs, ViewsOf("input", message.opens().inputs()));
  if (message.chunks().has_named()) {
    RONDO_ASSIGN(read.inputs, ViewsOf("input", message.chunks().named().inputs()));
  }
  return {};
}

Result<Snapshot> ReadSnapshot(const v1::Snapshot& message) {
  Snapshot snapshot{message.format(), message.model(), message.model_version(),
                    message.model_hash(), message.position()};
  if (message.has_config()) snapshot.config = message.config();
  snapshot.frame = message.frame();
  snapshot.sample_rate = message.sample_rate();
  snapshot.samples = message.samples();
  RONDO_ASSIGN(snapshot.remainder,
               ViewIf(message.has_remainder(), "the snapshot's remainder", message.remainder()));
  RONDO_TRY(snapshot.Check());
  for (const v1::Tensor& tensor : message.state()) {
    RONDO_ASSIGN(snapshot.state.emplace_back(), ViewOf("the snapshot's state", tensor));
  }
  return snapshot;
}

}  // namespace

StreamMessage ReadStreamMessage(std::string_view bytes, std::shared_ptr<const void> owner,
                                const CallLimits& limits) {
  if (std::optional<StreamMessage> plain = ReadPlainRequest(bytes, owner)) return *std::move(plain);
  auto message = std::make_shared<v1::StreamRequest>();
  const Status parsed = Parse(bytes, *message);
  owner.reset();
  if (!parsed) return {.readable = parsed};
  StreamMessage read{.bytes = std::ssize(bytes),
                     .model = message->model(),
                     .opens = message->opens().ids(),
                     .forks = message->forks().ids(),
                     .parents = message->forks().parents(),
                     .resets = message->resets(),
                     .chunks = message->chunks().ids(),
                     .positions = message->chunks().positions(),
                     .lengths = message->chunks().lengths(),
                     .exports = message->exports(),
                     .closes = message->closes()};
  read.readable = ReadTensors(*message, read);
  // One more than the limit is enough to be refused.
  for (const auto& given : message->imports() | std::views::take(limits.batch + 1)) {
    read.imports.emplace_back(given.id(), ReadSnapshot(given.snapshot()));
  }
  const auto parents = message->traceparents() | std::views::take(AnsweredRequest::kMostParents);
  read.traceparents.assign(parents.begin(), parents.end());
  read.owner = std::move(message);
  return read;
}

}  // namespace rondo
