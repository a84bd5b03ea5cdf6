// A server on loopback for the client's tests, whose calls break when a test says so.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <ranges>
#include <string>

#include "base/format.h"
#include "proto/translate.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo {

// Its model takes token ids, and its state tells every history of them apart. As a pipeline it
// takes them as "audio". Its outputs are then "all" states, with the last one negated as a tail,
// and the "even" ones.
class FakeServer : public v1::RondoService::Service {
 public:
  static constexpr int kMaxMessageBytes = 2 << 20;

  enum class Fault : uint8_t { kNone, kLoseReply, kHandOver };

  static int64_t Step(int64_t state, int64_t token) { return (state * 31 + token) % 1'000'000'007; }

  FakeServer() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .SetMaxReceiveMessageSize(kMaxMessageBytes)
                  .RegisterService(this)
                  .BuildAndStart();
    address = Format("127.0.0.1:{}", port);
  }

  std::string address;
  std::function<Fault()> fault = [] { return Fault::kNone; };  // For each request.
  std::function<void(const v1::StreamRequest&)> watch = [](auto& /*request*/) {};
  std::atomic<std::optional<Code>> import_error{std::nullopt};
  std::atomic<int64_t> steps = 0;  // That it has run.
  // It refuses a request with more of either, as if the reply were too large.
  std::atomic<int> most_exports = 1 << 20, most_steps = 1 << 20;
  std::atomic<int> snapshot_padding = 0;  // Bytes.
  std::atomic<bool> is_pipeline = false;
  std::atomic<v1::DataType> audio_type =
      v1::DATA_TYPE_UNSPECIFIED;       // Of the last request with audio.
  std::atomic<int64_t> snapshots = 0;  // That it has made.

 private:
  struct Sequence {
    int64_t position = 0, state = 0;
  };
  using Sequences = std::map<uint64_t, Sequence>;

  void Export(uint64_t id, const Sequence& sequence, v1::StreamResponse& response) {
    v1::SequenceSnapshot& added = *response.add_snapshots();
    ++snapshots;
    added.set_id(id);
    added.mutable_snapshot()->mutable_model()->resize(snapshot_padding, ' ');
    added.mutable_snapshot()->set_format(is_pipeline ? 3 : 1);
    added.mutable_snapshot()->set_position(sequence.position);
    *added.mutable_snapshot()->add_state() =
        ToProto(Tensor::FromIntegers({1}, {&sequence.state, 1}));
  }

  static void AddOutputs(std::vector<int64_t> all, std::optional<int64_t> tail,
                         v1::StreamResponse& response) {
    std::vector<int64_t> even = all;
    std::erase_if(even, [](int64_t state) { return state % 2 != 0; });
    if (tail) all.push_back(*tail);
    for (const auto& [name, own] : {std::pair("all", all), {"even", even}}) {
      (*response.mutable_rows())[name].add_counts(std::ssize(own));
      v1::Tensor& joined = (*response.mutable_outputs())[name];
      std::vector<int64_t> rows;
      if (!joined.shape().empty()) rows = ViewOf("", joined)->ToIntegers();
      rows.insert(rows.end(), own.begin(), own.end());
      joined = ToProto(Tensor::FromIntegers({std::ssize(rows)}, rows));
    }
  }

  v1::StreamResponse Answer(const v1::StreamRequest& request, Sequences& live) {
    v1::StreamResponse response;
    if (request.exports_size() > most_exports ||
        (request.chunks().has_x() && request.chunks().x().shape(0) > most_steps)) {
      response.mutable_refusal()->set_code(std::to_underlying(Code::kResourceExhausted));
      return response;
    }
    std::map<uint64_t, Code> errors;
    const auto is_sound = [&](uint64_t id) {
      if (!live.contains(id)) errors.emplace(id, Code::kNotFound);
      return !errors.contains(id);
    };
    for (const uint64_t id : request.opens().ids()) live[id] = {};
    for (const v1::SequenceSnapshot& given : request.imports()) {
      if (const std::optional<Code> code = import_error) {
        errors[given.id()] = *code;
      } else {
        live[given.id()] = {given.snapshot().position(),
                            ViewOf("", given.snapshot().state(0))->IntegerAt(0)};
      }
    }
    for (const auto [id, parent] :
         std::views::zip(request.forks().ids(), request.forks().parents())) {
      if (is_sound(parent)) live[id] = live[parent];
    }
    const v1::Chunks& chunks = request.chunks();
    std::vector<int64_t> y;
    if (chunks.has_x()) y = ViewOf("", chunks.x())->ToIntegers();
    int64_t width = 1;
    if (chunks.has_named()) {
      const v1::Tensor& audio = chunks.named().inputs().at("audio");
      audio_type = audio.type();
      y = ViewOf("", audio)->ToIntegers();
      width = std::ssize(y) / std::reduce(chunks.lengths().begin(), chunks.lengths().end());
    }
    size_t first = 0;
    for (const auto [id, at, length] :
         std::views::zip(chunks.ids(), chunks.positions(), chunks.lengths())) {
      const std::span own =
          std::span(y).subspan(std::exchange(first, first + length * width), length * width);
      if (is_sound(id) && live[id].position != at) errors[id] = Code::kFailedPrecondition;
      if (std::ranges::contains(own, -1)) errors.emplace(id, Code::kInvalidArgument);
      if (!is_sound(id)) continue;
      for (int64_t& token : own) token = live[id].state = Step(live[id].state, token);
      live[id].position += length;
      steps += length;
      if (!is_pipeline) continue;
      const bool flushes = std::ranges::contains(request.closes(), id) &&
                           !std::ranges::contains(request.exports(), id);
      AddOutputs({own.begin(), own.end()}, flushes ? std::optional(-live[id].state) : std::nullopt,
                 response);
    }
    if (!is_pipeline) *response.mutable_y() = ToProto(Tensor::FromIntegers({std::ssize(y)}, y));
    for (const uint64_t id : request.exports()) {
      if (is_sound(id)) Export(id, live[id], response);
    }
    for (const uint64_t id : request.closes()) {
      if (is_sound(id)) live.erase(id);
    }
    for (const auto [id, code] : errors) {
      v1::SequenceError& added = *response.add_errors();
      added.set_id(id);
      added.mutable_error()->set_code(std::to_underlying(code));
    }
    return response;
  }

  grpc::Status Stream(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::StreamResponse, v1::StreamRequest>* call) override {
    Sequences live;
    for (v1::StreamRequest request; call->Read(&request);) {
      watch(request);
      const Fault now = fault();
      if (now == Fault::kHandOver) {
        v1::StreamResponse last;
        last.set_handover(true);
        for (const auto& [id, sequence] : live) Export(id, sequence, last);
        call->Write(last);
      } else if (const v1::StreamResponse response = Answer(request, live); now == Fault::kNone) {
        call->Write(response);
        continue;
      }
      return {grpc::UNAVAILABLE, "gone"};
    }
    return grpc::Status::OK;
  }

  std::unique_ptr<grpc::Server> server_;
};

}  // namespace rondo
