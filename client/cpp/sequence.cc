#include "client/cpp/sequence.h"

#include <thread>
#include <utility>

#include "client/cpp/await.h"
#include "client/cpp/pipelines.h"
#include "client/cpp/sequence_batcher.h"

namespace rondo {
namespace {

using Action = SequenceRequest::Action;

// It holds the batcher, since the request's callback may destroy the sequence meanwhile.
void Submit(const std::shared_ptr<SequenceBatcher>& batcher, SequenceRequest request) {
  std::shared_ptr<SequenceBatcher>{batcher}->Submit(std::move(request));
}

Sequence::Callback<SequenceReply> WithOutputs(Sequence::Callback<NamedTensors> done) {
  return [done = std::move(done)](Result<SequenceReply> reply) mutable {
    done(std::move(reply).transform([](SequenceReply own) { return std::move(own.outputs); }));
  };
}

Result<v1::Snapshot> AwaitSnapshot(SequenceBatcher& batcher, SequenceRequest request) {
  return Await<SequenceReply>(batcher.uses_shared_memory(),
                              [&](auto done) {
                                request.done = std::move(done);
                                batcher.Submit(std::move(request));
                              })
      .transform([](SequenceReply reply) { return std::move(reply.snapshot); });
}

}  // namespace

Sequence::Sequence(std::shared_ptr<SequenceBatcher> batcher, std::shared_ptr<SequenceRecord> record)
    : batcher_(std::move(batcher)), record_(std::move(record)) {}

Sequence& Sequence::operator=(Sequence&& other) noexcept {
  Sequence taken(std::move(other));
  std::swap(batcher_, taken.batcher_);
  std::swap(record_, taken.record_);
  return *this;
}

Result<Sequence> Sequence::Open(std::shared_ptr<SequenceBatcher> batcher,
                                const SequenceOptions& options) {
  const bool has_states = options.h0 || options.c0;
  const Tensor rate = Tensor::FromIntegers({1}, {&options.sample_rate, 1});
  NamedViews inputs = options.inputs;
  if (options.sample_rate != 0) inputs[kSampleRateInput] = rate.view();
  if (int{has_states} + int{!inputs.empty()} + int{options.snapshot.has_value()} > 1) {
    return Invalid(
        "a sequence begins from only one of h0 and c0, inputs or a sample rate, and a snapshot");
  }
  auto record = std::make_shared<SequenceRecord>(batcher->NextId());
  SequenceRequest request{.record = record, .action = Action::kOpen};
  RONDO_TRY(request.SetNamed(inputs, 1));
  if (has_states || options.snapshot) {
    request.start = &options;
    request.most_shared = 1;
  }
  RONDO_ASSIGN(const v1::Snapshot first, AwaitSnapshot(*batcher, std::move(request)));
  record->version = first.model_hash();
  record->has_tail = IsOfPipeline(first);
  return Sequence(std::move(batcher), std::move(record));
}

void Sequence::Feed(const TensorView& x, const FeedOptions& options, Callback<Tensor> done) {
  SequenceRequest request{.record = record_, .action = Action::kFeed, .reset = options.reset};
  if (const Status set = request.SetX(x); !set) return done(std::unexpected(set.error()));
  request.done = [done = std::move(done)](Result<SequenceReply> reply) mutable {
    done(std::move(reply).and_then(
        [](SequenceReply own) { return OnlyOutput(std::move(own.y), own.outputs); }));
  };
  Submit(batcher_, std::move(request));
}

void Sequence::Feed(const NamedViews& inputs, const FeedOptions& options,
                    Callback<NamedTensors> done) {
  SequenceRequest request{.record = record_, .action = Action::kFeed, .reset = options.reset};
  if (const Status set = request.SetNamed(inputs, options.steps); !set)
    return done(std::unexpected(set.error()));
  request.done = WithOutputs(std::move(done));
  Submit(batcher_, std::move(request));
}

Result<Tensor> Sequence::Feed(const TensorView& x, const FeedOptions& options) {
  return Await<Tensor>(batcher_->uses_shared_memory(),
                       [&](Callback<Tensor> done) { Feed(x, options, std::move(done)); });
}

Result<NamedTensors> Sequence::Feed(const NamedViews& inputs, const FeedOptions& options) {
  return Await<NamedTensors>(batcher_->uses_shared_memory(), [&](Callback<NamedTensors> done) {
    Feed(inputs, options, std::move(done));
  });
}

Result<v1::Snapshot> Sequence::Export() {
  return AwaitSnapshot(*batcher_, {.record = record_, .action = Action::kExport});
}

void Sequence::Finish(Callback<NamedTensors> done) {
  Submit(batcher_,
         {.record = record_, .action = Action::kFinish, .done = WithOutputs(std::move(done))});
}

Result<NamedTensors> Sequence::Finish() {
  return Await<NamedTensors>(batcher_->uses_shared_memory(),
                             [&](Callback<NamedTensors> done) { Finish(std::move(done)); });
}

void Sequence::Close() {
  if (!batcher_) return;
  batcher_->RefuseMore(*record_);
  // A callback cannot wait for a reply.
  if (SequenceBatcher::InCallback()) {
    std::thread([batcher = batcher_, record = record_] { batcher->Close(record); }).detach();
  } else {
    batcher_->Close(record_);
  }
}

}  // namespace rondo
